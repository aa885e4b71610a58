"""Ways in which Python can read a setting. Each returns a function that reads it, and one that sets it."""

import argparse
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import operator
import os
import threading
import types

import numpy as np

from tests.capture import elsewhere

CASES = {}
GAIN, NUMPY_GAIN = 1.0, np.float64(1)
ARGS = argparse.Namespace(loss=argparse.Namespace(beta=1.0, unread=0), unread=0)
CFG = {"a": {"b": 1.0, "unread": 0}, "unread": 0}


def case(function):
    CASES[function.__name__] = function
    return function


def setter(owner, name):
    return functools.partial(operator.setitem if isinstance(owner, dict | list) else setattr, owner, name)


class Box:
    def __init__(self, **members):
        vars(self).update(members)


@case
def a_global():
    return lambda: GAIN, setter(globals(), "GAIN")


@case
def a_global_by_name():
    return lambda: globals()["gain".upper()], setter(globals(), "GAIN")


@case
def a_numpy_scalar():
    return lambda: NUMPY_GAIN, lambda value: globals().update(NUMPY_GAIN=np.float64(value))


@case
def a_numpy_array():
    table = np.ones(3)
    return lambda: float(table.mean()), table.fill


@case
def a_numpy_function():
    table = np.ones(3)
    return lambda: float(np.mean(table * 1)), table.fill


@case
def an_element_of_a_large_array():
    table = np.ones((1 << 9, 1 << 9))
    return lambda: float(table[7, 9]), table.fill


@case
def a_closure():
    beta = 1.0

    def change(value):
        nonlocal beta
        beta = value

    return lambda: sum(beta * share for share in [0.5, 0.5]), change


@case
def a_chain_of_attributes():
    return lambda: ARGS.loss.beta, setter(ARGS.loss, "beta")


@case
def a_link_of_a_chain():
    root = Box(a=Box(b=Box(c=Box(d=Box(e=1.0)))))
    return lambda: root.a.b.c.d.e, lambda value: setattr(root.a.b, "c", Box(d=Box(e=value)))


@case
def a_chain_of_items():
    return lambda: CFG["a"]["b"], setter(CFG["a"], "b")


@case
def a_chain_through_locals():
    def inner(loss, *, also):
        return loss.beta if also else 0.0

    def read():
        options = ARGS
        return inner(*[options.loss], **{"also": options})

    return read, setter(ARGS.loss, "beta")


@case
def a_chain_through_a_result():
    def options():
        return ARGS

    return lambda: options().loss.beta, setter(ARGS.loss, "beta")


@case
def a_chain_through_a_choice():
    return lambda: (ARGS.loss if GAIN else None).beta, setter(ARGS.loss, "beta")


@case
def a_cached_getter():
    options = functools.cache(lambda: Box(beta=1.0))
    return lambda: options().beta, setter(options(), "beta")


@case
def a_computed_name():
    box, index = Box(beta_2=1.0, unread=0), 1
    return lambda: getattr(box, f"beta_{index + 1}"), setter(box, "beta_2")


@case
def a_name_from_c():
    box = Box(beta=1.0)
    return lambda: getattr(box, "".join(reversed("ateb"))), setter(box, "beta")


@case
def an_attribute_that_appears():
    box = Box()
    return lambda: getattr(box, "beta", 1.0), setter(box, "beta")


@case
def a_key_that_appears():
    table = {}
    return lambda: table.get("beta", 1.0), setter(table, "beta")


@case
def a_key_in_a_large_dict():
    table = dict.fromkeys(range(10_000), 1.0)
    return lambda: table[77], setter(table, 77)


@case
def the_last_of_a_list():
    history = [1.0]
    return lambda: history[-1], history.append


@case
def a_loop_over_objects():
    terms = {"x": Box(weight=1.0), "y": Box(weight=0.0)}
    return lambda: sum([term.weight for _, term in terms.items()]), setter(terms["x"], "weight")


@case
def a_sum_in_c():
    weights = [1.0, 0.0]
    return lambda: sum(weights), setter(weights, 0)


@case
def a_member_of_a_set():
    enabled = set()
    return lambda: 2.0 if 2.0 in enabled else 3.0 if 3.0 in enabled else 1.0, lambda value: (
        enabled.clear(),
        enabled.add(value),
    )


@case
def spread_keywords():
    options = {"beta": 1.0}
    return lambda: (lambda beta: beta)(**options), setter(options, "beta")


@case
def a_getter_in_c():
    return lambda: operator.attrgetter("loss.beta")(ARGS), setter(ARGS.loss, "beta")


@case
def a_dataclass_as_a_dict():
    options = dataclasses.make_dataclass("Options", ["beta"])(1.0)
    return lambda: dataclasses.asdict(options)["beta"], setter(options, "beta")


@case
def a_class_attribute():
    class Base:
        beta = 1.0

    class Derived(Base):
        def read(self):
            return type(self).beta

    return Derived().read, setter(Base, "beta")


@case
def an_attribute_of_super():
    class Base:
        beta = 1.0

    class Derived(Base):
        beta = 0.0

        def read(self):
            return super().beta

    return Derived().read, setter(Base, "beta")


@case
def a_property():
    class Schedule:
        __slots__ = ("_step",)

        @property
        def options(self):
            return self._step

    schedule = Schedule()
    schedule._step = Box(beta=1.0)
    return lambda: schedule.options.beta, lambda value: setattr(schedule, "_step", Box(beta=value))


@case
def a_dict_with_attributes():
    class Options(dict):
        __getattr__ = dict.__getitem__

    options = Options(loss=Options(beta=1.0))
    return lambda: options.loss.beta, setter(options["loss"], "beta")


@case
def a_getattr_in_python():
    class Options:
        def __init__(self, table):
            self.table = table

        def __getattr__(self, name):
            found = self.table[name]
            return Options(found) if isinstance(found, dict) else found

    options = Options(CFG)
    return lambda: options.a.b, setter(CFG["a"], "b")


@case
def a_user_dict():
    options = collections.ChainMap({}, collections.UserDict(beta=1.0))
    return lambda: options["beta"], lambda value: options.maps[1].update(beta=value)


@case
def a_read_only_view():
    table = {"beta": 1.0}
    view = types.MappingProxyType(table)
    return lambda: view["beta"], setter(table, "beta")


@case
def a_default_argument():
    def read(beta=1.0):
        return beta

    return read, lambda value: setattr(read, "__defaults__", (value,))


@case
def a_mutable_default():
    def read(*, options={"beta": 1.0}):  # noqa: B006
        return options["beta"]

    return read, setter(read.__kwdefaults__["options"], "beta")


@case
def a_partial():
    scaled = functools.partial(lambda beta: beta, beta=1.0)
    return lambda: scaled(), setter(scaled.keywords, "beta")


@case
def an_enum():
    level = enum.Enum("Level", {"LOW": 1.0, "MIDDLE": 2.0, "HIGH": 3.0})
    box = Box(level=level.LOW)
    return lambda: box.level.value, lambda value: setattr(box, "level", level(value))


@case
def the_environment():
    return lambda: float(os.environ.get("MW_TEST_BETA", "1")), set_in_environment


@case
def getenv():
    return lambda: float(os.getenv("MW_TEST_BETA") or 1), set_in_environment


def set_in_environment(value):
    os.environ["MW_TEST_BETA"] = str(value)
    if value == 1:
        del os.environ["MW_TEST_BETA"]


@case
def a_helper_in_another_module():
    return lambda: elsewhere.gain(), setter(elsewhere, "GAIN")


@case
def an_import_in_place():
    def read():
        from tests.capture.elsewhere import GAIN

        return GAIN

    return read, setter(elsewhere, "GAIN")


@case
def a_replaced_function():
    box = Box(schedule=lambda: 1.0)
    return lambda: box.schedule(), lambda value: setattr(box, "schedule", lambda: value)


@case
def a_context_variable():
    beta = contextvars.ContextVar("beta", default=1.0)
    return lambda: beta.get(), beta.set


@case
def a_thread_local():
    local = threading.local()
    return lambda: getattr(local, "beta", 1.0), setter(local, "beta")


@case
def a_generator_and_a_handler():
    @contextlib.contextmanager
    def losses(options):
        yield options.loss

    def read():
        with losses(ARGS) as loss:
            try:
                return loss.gamma
            except AttributeError:
                return loss.beta

    return read, setter(ARGS.loss, "beta")


@case
def a_long_function_with_no_source():
    scope = {f"g{number}": 0.0 for number in range(300)} | {"box": Box(beta=1.0)}
    exec(f"def read(): return {' + '.join(list(scope)[:300])} + box.beta", scope)
    return scope["read"], setter(scope["box"], "beta")


def change_what_is_unread():
    ARGS.unread += 1
    ARGS.loss.unread += 1
    CFG["unread"] += 1
    CFG["a"]["unread"] += 1
