import functools
import os
import signal

import click
import psutil
import pytest

from meshwright.cli import launch
from meshwright.errors import MeshwrightError
from meshwright.ir.mesh import Mesh


@pytest.fixture(autouse=True)
def restored_signals():
    """The launcher leaves its handlers in place."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def ranks_alive():
    commands = (child.cmdline() for child in psutil.Process().children() if child.status() != "zombie")
    return [command for command in commands if "spawn_main" in " ".join(command)]


def test_a_mistake_on_the_ranks_comes_back_as_one_message(capfd):
    with pytest.raises(MeshwrightError, match=r"^Mesh axis 'dp' has size 0"):
        launch.run_on_ranks(functools.partial(Mesh, dp=0), 2)
    assert "Traceback" not in capfd.readouterr().err


def test_an_interrupt_leaves_no_rank_behind():
    interrupt_then_hang = (
        f"import os, time\nif os.environ['RANK'] == '1': os.kill({os.getpid()}, 2)\ntime.sleep(200)"
    )
    with pytest.raises(click.Abort):
        launch.run_on_ranks(functools.partial(exec, interrupt_then_hang, {}), 2)
    assert not ranks_alive()


def test_a_failure_on_one_rank_ends_the_job_though_that_rank_could_not_exit_in_order():
    """The handler blocks as destroying an NCCL group does, and rank 0 waits as it would in a collective."""
    fail_or_hang = (
        "import atexit, os, threading\n"
        "forever = threading.Event().wait\n"
        "atexit.register(forever)\n"
        "threading.Thread(target=forever).start()\n"
        "1 / 0 if os.environ['RANK'] == '1' else forever()"
    )
    with pytest.raises(click.ClickException, match=r"(?s)Rank 1 failed.*ZeroDivisionError"):
        launch.run_on_ranks(functools.partial(exec, fail_or_hang, {}), 2)
    assert not ranks_alive()
