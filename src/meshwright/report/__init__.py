"""Plans as pages, traces and tables, and a real run beside its prediction."""

from meshwright.report.chrome_trace import write_trace
from meshwright.report.overview import plan_page

__all__ = ["plan_page", "write_trace"]
