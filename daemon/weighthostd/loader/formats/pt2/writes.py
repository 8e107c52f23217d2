"""Which constants a package's code may write. Its table does not say, so its source is read.

Each constant is followed through views and moves to every call that it reaches. Whatever is
not known to be a read counts as a write: that costs memory, and the opposite, right answers.
"""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from weighthost._protocol.manifest import OperatorUse

# Strings and comments.
_NOISE = re.compile(r'R"\(.*?\)"|"(?:[^"\\\n]|\\.)*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)<[\w\s:,*&]*>")
_TOKEN = re.compile(r"[A-Za-z_][\w:]*|->|[=!<>]=|\S")
_WORD = re.compile(r"[A-Za-z_]\w*")
_ASSIGNED = re.compile(r"(\w+)\s*(?:\[[^\]]*\])?\s*=(?!=)")
_DECLARED = re.compile(r"(?:^|[{}])\s*(?:\w+Handle|std::vector|std::array)\s+(\w+)\s*[({]")

WRITTEN = "the model writes them"
RETURNED = "the model returns them, so its caller could write them"
_UNCLEAR = "the package's source uses them in a way that is not understood"

_BINDING = re.compile(r"auto&\s*(\w+)\s*=\s*constants_->at\((\d+)\)\s*$")
_FUNCTION = re.compile(r"\bAOTInductorModel::(?=\w+\()")
_TRITON = re.compile(r"\bvoid (call_\w+)\(([^{]*?)\)\s*\{\s*/\*(.*?)\*/", re.DOTALL)
_SHIM = re.compile(r"aoti_torch_(?:(?:cpu|cuda|aten)_)?(\w+)")
_DECLARED_SHIM = re.compile(r"AOTITorchError\s+(aoti_torch_\w+)\s*\(")
_PROXY = "aoti_torch_proxy_executor_call_function"

# These give their argument back in another wrapping.
_TRANSPARENT = {
    "RAIIAtenTensorHandle",
    "pointer_to_optional_value",
    "reinterpret_cast",
    "reinterpret_tensor_wrapper",
    "static_cast",
    "std::move",
    "temporary_reference",
    "wrap_with_raii_handle_if_needed",
}
_HARMLESS_MEMBERS = {"reset", "size", "sizes", "stride", "strides", "storage_offset"}
_HARMLESS_CALLS = {"assert_size_stride", "assert_alignment", "assert_inf_and_nan"}

# Shims whose results look into their arguments' memory.
VIEW_SHIMS = {
    "_reinterpret_tensor",
    "as_strided",
    "assign_tensors",
    "assign_tensors_out",
    "narrow",
    "new_tensor_handle",
    "permute",
    "reshape",
    "slice_Tensor",
    "squeeze_dim",
    "view_as_complex",
    "view_as_real",
    "view_dtype",
}


class _Mention(NamedTuple):
    """A variable in a statement, what follows a dot after it, and the call that it goes to.

    `function` is empty outside any call. `before` has the tokens before it in its argument.
    """

    variable: str
    member: str | None
    function: str
    position: int
    before: list[str]


def _target(statement: str) -> str | None:
    """The variable that is assigned to, or declared with a constructor's arguments."""
    found = _ASSIGNED.search(statement) or _DECLARED.search(statement)
    return found[1] if found else None


def _mentions(statement: str, variables: Container[str]) -> Iterator[_Mention]:
    """Just enough C++ to follow a tensor through a generated wrapper."""
    tokens, no_calls = _TOKEN.findall(statement), {"", _target(statement), *_TRANSPARENT}
    # For each open bracket: the function before it, the argument's number and its start.
    stack: list[tuple[str, int, int]] = []
    for at, token in enumerate(tokens):
        before = tokens[at - 1] if at else ""
        if token in "({[":
            stack.append((before if token == "(" and _WORD.match(before) else "", 0, at + 1))
        elif token in ")}]":
            del stack[-1:]
        elif token == "," and stack:
            stack[-1] = (stack[-1][0], stack[-1][1] + 1, at + 1)
        elif token in variables and before not in (".", "->") and tokens[at + 1 :][:1] != ["("]:
            after = tokens[at + 1 : at + 3]
            member = after[1] if len(after) == 2 and after[0] == "." else None
            calls = [call for call in stack if call[0] not in no_calls]
            function, position, start = calls[-1] if calls else ("", 0, at)
            yield _Mention(token, member, function, position, tokens[start:at])


def shim_writes(shim: str, position: int) -> bool:
    """Whether the C shim of an ATen operator may write its argument at `position`."""
    if re.search(r"inplace|fq_helper$|^set__|^get_data_ptr$|^_q.*_binary", shim):
        return True
    # An `out` tensor comes first, as does the one that an in-place operator changes.
    return position == 0 and bool(re.search(r"_out$|_$|[a-z]__[A-Za-z]+$", shim))


def find_writes(source: str, operators: str | None, count: int) -> "Findings":
    """`operators` is the JSON that lists the package's calls of custom operators."""
    findings = Findings(source, operators)
    for function in _FUNCTION.split(_TEMPLATE_ARGUMENTS.sub("", _NOISE.sub("", source))):
        # const_run_impl only hands the results of _const_run_impl on.
        if "constants_" in function and not function.startswith("const_run_impl("):
            findings.trace(function.split(";"))
    if findings.lost_track or not findings.variables:
        reason = "the package's source reaches its constants in a way that is not understood"
        findings.private = dict.fromkeys(range(count), reason)
        findings.uses.clear()
    return findings


class Findings:
    """By a constant's index: why it must be `private`, its `uses` by operators, its variable."""

    def __init__(self, source: str, operators: str | None) -> None:
        self.private: dict[int, str] = {}
        self.uses: dict[int, set[OperatorUse]] = defaultdict(set)
        self.variables: dict[int, str] = {}
        self.lost_track = False
        self._read_only = {name: _triton_reads(*rest) for name, *rest in _TRITON.findall(source)}
        self._custom_shims = set(_DECLARED_SHIM.findall(source))
        self._operators = operators
        # For each variable of the function in hand, the constants that it may look into.
        self._aliases: dict[str, set[int]] = {}

    def trace(self, statements: list[str]) -> None:
        self._aliases, rest = {}, []
        for statement in statements:
            words = set(_WORD.findall(statement))
            if binding := _BINDING.search(statement):
                self._aliases[binding[1]] = {int(binding[2])}
                self.variables[int(binding[2])] = binding[1]
            elif "constants_" in words:
                self.lost_track = True
            elif self._aliases:
                rest.append((statement, words))
        # Again until nothing is new, since a loop can carry an alias back to an earlier line.
        known = -1
        while known != self._count_aliases():
            known = self._count_aliases()
            for statement, words in rest:
                if any(word in self._aliases for word in words):
                    for mention in list(_mentions(statement, self._aliases)):
                        self._judge(statement, mention)

    def _count_aliases(self) -> int:
        return sum(map(len, self._aliases.values()))

    def _judge(self, statement: str, mention: _Mention) -> None:
        function = mention.function
        if mention.member in _HARMLESS_MEMBERS or function in _HARMLESS_CALLS:
            return
        shim = None if function in self._custom_shims else _SHIM.fullmatch(function)
        if not function:
            if target := _target(statement):
                self._alias(mention, target)
            elif not re.fullmatch(rf"[\s{{}}]*[\w:]+\s+{mention.variable}\s*", statement):
                self._mark(mention, _UNCLEAR)
        elif function == _PROXY:
            self._record_use(statement, mention)
        elif shim and shim[1] in VIEW_SHIMS:
            # A shim returns tensors through the addresses that it is passed.
            for result in re.findall(r"[(,]\s*&(\w+)", statement):
                self._alias(mention, result)
        elif shim:
            if shim_writes(shim[1], mention.position):
                self._mark(mention, WRITTEN)
        elif mention.member == "data_ptr" and mention.before[:1] == ["("]:
            # A C++ kernel: the pointer is cast to the type of its parameter.
            if mention.before[1:2] != ["const"]:
                self._mark(mention, WRITTEN)
        elif (reads := self._read_only.get(function)) is not None:
            if mention.position not in reads:
                self._mark(mention, WRITTEN)
        else:
            self._mark(mention, f"the model passes them to {function}, which may write them")

    def _alias(self, mention: _Mention, variable: str) -> None:
        if variable == "output_handles":
            self._mark(mention, RETURNED)
        else:
            self._aliases.setdefault(variable, set()).update(self._aliases[mention.variable])

    def _mark(self, mention: _Mention, reason: str) -> None:
        for index in self._aliases[mention.variable]:
            self.private.setdefault(index, reason)

    def _record_use(self, statement: str, mention: _Mention) -> None:
        """An operator's schema says what it writes, and only a client has that schema."""
        try:
            number = re.findall(rf"{_PROXY}\(\s*\w+,\s*(\d+)", statement)[0]
            node = json.loads(self._operators or "")["nodes"][int(number)]["node"]
            operator = str(node["target"])
            given = {str(each["name"]): json.dumps(each["arg"]) for each in node["inputs"]}
            if "::" not in operator:
                raise ValueError
        except (ValueError, LookupError, TypeError):
            self._mark(mention, "the model passes them to an operator that may write them")
            return
        for index in self._aliases[mention.variable]:
            # By its own name or, through a view that the JSON names otherwise, as any argument.
            direct = mention.variable == self.variables[index]
            named = [name for name, value in given.items() if f'"{mention.variable}"' in value]
            arguments: list[str | None] = [*named] if direct and named else [None]
            self.uses[index].update(OperatorUse(operator, each) for each in arguments)


def _triton_reads(parameters: str, kernel: str) -> frozenset[int] | None:
    """The positions that a generated kernel only reads. None for one that a person wrote."""
    if "user_autotune" in kernel:
        return None
    mutated = " ".join(re.findall(r"'mutated_arg_names': \[(.*?)\]", kernel))
    names = re.findall(r"(\w+)\s*(?:=[^,]*)?(?:,|$)", parameters)
    return frozenset(
        position
        for position, name in enumerate(names)
        if name.startswith(("in_ptr", "arg_")) and f"'{name}'" not in mutated
    )
