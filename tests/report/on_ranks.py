import meshwright as mw
from tests.models import MLP, UNSEARCHED, pairs


def profiled(options):
    batch = pairs()
    model = mw.parallelize(MLP(), batch, **UNSEARCHED, **options)
    return mw.profile(model, lambda: model(**batch).backward(), steps=1).modules
