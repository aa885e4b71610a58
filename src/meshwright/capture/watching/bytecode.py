"""Decodes bytecode into a few kinds of instruction, which are the same on every Python version."""

import dis
import enum
import functools
import itertools
from types import CodeType
from typing import Any, NamedTuple


class Kind(enum.StrEnum):
    """What an instruction does with its operands. `ShadowFrame` has a method of each name."""

    NULL = "null"  # Fills the slot of a call's `self`.
    CONSTANT = "constant"
    LOCAL = "local"
    GLOBAL = "load_global"
    CELL = "load_cell"
    ATTRIBUTE = "load_attribute"
    IMPORT_FROM = "import_from"
    SUPER = "load_from_super"
    ITEM = "load_item"
    CONTAINS = "contains"
    STORE_GLOBAL = "store_global"
    STORE_CELL = "store_cell"
    STORE_ATTRIBUTE = "store_attribute"
    STORE_ITEM = "store_item"
    CALL = "call"
    BINARY = "binary"
    FORMAT = "format"
    JOIN = "join"
    PACK = "pack"  # Builds a tuple, a list or a dict.
    APPEND = "append"  # Adds to one that is being built.
    EXTEND = "extend"
    ITERATE = "iterate"
    TEST = "test"  # Takes the truth value.
    COPY = "copy"
    SWAP = "swap"
    MOVE = "move"  # Does not look into its operands.
    OTHER = "other"


class Instruction(NamedTuple):
    kind: Kind
    argument: Any
    depth: int  # Of the stack, before it runs.
    pops: int
    pushes: int
    following: int  # The offset of the next instruction.


_OPCODES = {
    Kind.CONSTANT: "LOAD_CONST LOAD_SMALL_INT",
    Kind.GLOBAL: "LOAD_GLOBAL",
    Kind.CELL: "LOAD_DEREF",
    Kind.ATTRIBUTE: "LOAD_ATTR LOAD_METHOD",
    Kind.IMPORT_FROM: "IMPORT_FROM",
    Kind.NULL: "PUSH_NULL",
    Kind.SUPER: "LOAD_SUPER_ATTR",
    Kind.ITEM: "BINARY_SUBSCR",
    Kind.CONTAINS: "CONTAINS_OP",
    Kind.STORE_GLOBAL: "STORE_GLOBAL DELETE_GLOBAL",
    Kind.STORE_CELL: "STORE_DEREF DELETE_DEREF",
    Kind.STORE_ATTRIBUTE: "STORE_ATTR DELETE_ATTR",
    Kind.STORE_ITEM: "STORE_SUBSCR DELETE_SUBSCR STORE_SLICE",
    Kind.CALL: "CALL CALL_KW CALL_FUNCTION_EX IMPORT_NAME",
    Kind.BINARY: "BINARY_OP",
    Kind.FORMAT: "FORMAT_VALUE FORMAT_SIMPLE",
    Kind.JOIN: "BUILD_STRING",
    Kind.PACK: "BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP LIST_TO_TUPLE "
    "CALL_INTRINSIC_1",
    Kind.APPEND: "LIST_APPEND SET_ADD MAP_ADD",
    Kind.EXTEND: "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE",
    Kind.ITERATE: "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX",
    Kind.TEST: "TO_BOOL UNARY_NOT",
    Kind.COPY: "COPY",
    Kind.SWAP: "SWAP",
    Kind.MOVE: "IS_OP POP_TOP RETURN_VALUE YIELD_VALUE STORE_FAST STORE_FAST_STORE_FAST MAKE_FUNCTION "
    "SET_FUNCTION_ATTRIBUTE",
}
_KINDS = {name: kind for kind, names in _OPCODES.items() for name in names.split()}
_NO_RESULT = ("STORE_", "DELETE_", "POP_", "JUMP_", "RETURN_", "END_FOR", "RAISE_", "RERAISE")
_IDLE = frozenset({"NOP", "NOT_TAKEN", "RESUME", "PRECALL", "KW_NAMES", "MAKE_CELL", "COPY_FREE_VARS"})
_ONLY_PUSH = (
    Kind.NULL,
    Kind.IMPORT_FROM,
    Kind.CONSTANT,
    Kind.LOCAL,
    Kind.GLOBAL,
    Kind.CELL,
    Kind.COPY,
    Kind.SWAP,
)
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


@functools.lru_cache(maxsize=1 << 12)
def decode(code: CodeType) -> dict[int, Instruction]:
    """Returns the instructions that matter, by offset. A prefix `EXTENDED_ARG` maps to what it extends."""
    bytecode = dis.Bytecode(code)
    raw = list(bytecode)
    following = {each.offset: after.offset for each, after in itertools.pairwise(raw)}
    depths, decoded = _depths(bytecode, raw, following), dict[int, Instruction]()
    calls = [each for each in raw if each.opname in ("KW_NAMES", "CALL")]
    with_keywords = {call.offset for names, call in itertools.pairwise(calls) if names.opname == "KW_NAMES"}
    for each in reversed(raw):
        after = following.get(each.offset, -1)
        if each.opname == "EXTENDED_ARG":
            decoded.update({each.offset: decoded[after]} if after in decoded else {})
        elif each.offset in depths and each.opname not in _IDLE:
            kind, argument = _meaning(each, each.offset in with_keywords)
            pops, pushes = _pops_and_pushes(each, kind)
            decoded[each.offset] = Instruction(kind, argument, depths[each.offset], pops, pushes, after)
    return decoded


def _meaning(raw: dis.Instruction, follows_keywords: bool) -> tuple[Kind, Any]:
    name = raw.opname
    if name == "STORE_FAST_LOAD_FAST":
        return Kind.LOCAL, (None,) if len(set(raw.argval)) == 1 else raw.argval[1:]
    if name.startswith("LOAD_FAST") and name != "LOAD_FAST_AND_CLEAR":
        return Kind.LOCAL, raw.argval if type(raw.argval) is tuple else (raw.argval,)
    if name == "BINARY_OP":
        return Kind.ITEM if raw.argrepr == "[]" else Kind.BINARY, raw.argrepr
    if "JUMP" in name:
        return Kind.MOVE if "NONE" in name else Kind.TEST, None
    kind = _KINDS.get(name, Kind.OTHER)
    if kind is Kind.CALL:
        return kind, (name, raw.argval, follows_keywords or name != "CALL")
    if kind in (Kind.FORMAT, Kind.APPEND, Kind.EXTEND):
        return kind, raw.arg
    return kind, name if kind in (Kind.STORE_ITEM, Kind.PACK) else raw.argval


def _effect(raw: dis.Instruction, jumps: bool = False) -> int:
    """Returns by how much the stack grows. For a few opcodes, `dis` does not tell it as it happens."""
    if raw.opname == "PRECALL":
        return 0
    if raw.opname == "CALL":
        return -1 - raw.argval
    return 1 if raw.opname == "RETURN_GENERATOR" else dis.stack_effect(raw.opcode, raw.arg, jump=jumps)


def _pops_and_pushes(raw: dis.Instruction, kind: Kind) -> tuple[int, int]:
    effect = _effect(raw)
    if raw.opname == "STORE_FAST_LOAD_FAST":
        return 1, 1
    if kind in _ONLY_PUSH:
        return 0, effect
    if kind in (Kind.ATTRIBUTE, Kind.SUPER) or raw.opname.startswith("UNPACK_"):
        pops = 3 if kind is Kind.SUPER else 1
        return pops, pops + effect
    has_result = kind not in (Kind.APPEND, Kind.EXTEND) and not raw.opname.startswith(_NO_RESULT)
    pushes = max(int(has_result), effect)
    return pushes - effect, pushes


def _depths(bytecode: Any, raw: list[dis.Instruction], following: dict[int, int]) -> dict[int, int]:
    """Returns the depth of the stack before each instruction that can be reached."""
    by_offset, depths = {each.offset: each for each in raw}, dict[int, int]()
    waiting = [(entry.target, entry.depth + entry.lasti + 1) for entry in bytecode.exception_entries]
    waiting.append((0, 0))
    while waiting:
        offset, depth = waiting.pop()
        if offset in depths or offset not in by_offset:
            continue
        each, depths[offset] = by_offset[offset], depth
        if each.opcode in _JUMPS:
            waiting.append((each.argval, depth + _effect(each, jumps=True)))
        if not each.opname.startswith(_ENDS):
            waiting.append((following.get(offset, -1), depth + _effect(each)))
    return depths
