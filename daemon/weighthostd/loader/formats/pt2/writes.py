"""Which constants a package's code may write. Its table does not say, so its source is read.

Each constant is followed through views and moves to every call that it reaches. Whatever is
not known to be a read counts as a write: that costs memory, and the opposite, right answers.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from weighthost._protocol.manifest import OperatorUse
from weighthostd.loader.formats.pt2.statements import Call, Mention, Statement, without_noise

WRITTEN = "the model writes them"
RETURNED = "the model returns them, so its caller could write them"

_BINDING = re.compile(r"auto&\s*(\w+)\s*=\s*constants_->at\((\d+)\)\s*$")
_FUNCTION = re.compile(r"\bAOTInductorModel::(?=\w+\()")
_TRITON = re.compile(r"\bvoid (call_\w+)\(([^{]*?)\)\s*\{\s*/\*(.*?)\*/", re.DOTALL)
_SHIM = re.compile(r"aoti_torch_(?:(?:cpu|cuda|aten)_)?(\w+)")
_DECLARED_SHIM = re.compile(r"AOTITorchError\s+(aoti_torch_\w+)\s*\(")
_PROXY = "aoti_torch_proxy_executor_call_function"

# These give their argument back in another wrapping.
_TRANSPARENT = frozenset(
    {
        "RAIIAtenTensorHandle",
        "pointer_to_optional_value",
        "reinterpret_cast",
        "reinterpret_tensor_wrapper",
        "static_cast",
        "std::move",
        "temporary_reference",
        "wrap_with_raii_handle_if_needed",
    }
)
_HARMLESS_MEMBERS = frozenset({"reset", "size", "sizes", "stride", "strides", "storage_offset"})
_HARMLESS_CALLS = frozenset({"assert_size_stride", "assert_alignment", "assert_inf_and_nan"})

# Shims whose results look into their arguments' memory.
VIEW_SHIMS = frozenset(
    {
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
)


def shim_writes(shim: str, position: int) -> bool:
    """Whether the C shim of an ATen operator may write its argument at `position`."""
    if re.search(r"inplace|fq_helper$|^set__|^get_data_ptr$|^_q.*_binary", shim):
        return True
    # An `out` tensor comes first, as does the one that an in-place operator changes.
    return position == 0 and bool(re.search(r"_out$|_$|[a-z]__[A-Za-z]+$", shim))


@dataclass
class Findings:
    """By a constant's index: why it must be private, and which operators are handed it."""

    private: dict[int, str] = field(default_factory=dict)
    uses: dict[int, set[OperatorUse]] = field(default_factory=lambda: defaultdict(set))


def find_writes(source: str, operators: str | None, count: int) -> Findings:
    """`operators` is the JSON that lists the package's calls of custom operators."""
    tracer = _Tracer(source, operators)
    for function in _FUNCTION.split(without_noise(source)):
        # const_run_impl only hands the results of _const_run_impl on.
        if "constants_" in function and not function.startswith("const_run_impl("):
            tracer.trace([Statement(text) for text in function.split(";")])
    if tracer.lost_track or (count and not tracer.bound):
        reason = "the package's source reaches its constants in a way that is not understood"
        return Findings(dict.fromkeys(range(count), reason))
    return tracer.findings


class _Tracer:
    def __init__(self, source: str, operators: str | None) -> None:
        self.findings = Findings()
        self.bound = self.lost_track = False
        self._read_only = {name: _triton_reads(*rest) for name, *rest in _TRITON.findall(source)}
        self._custom_shims = set(_DECLARED_SHIM.findall(source))
        self._operators = operators
        # For each variable of the function in hand, the constants that it may look into.
        self._aliases: dict[str, set[int]] = {}
        self._variables: dict[int, str] = {}

    def trace(self, statements: list[Statement]) -> None:
        self._aliases, rest = {}, []
        for statement in statements:
            if binding := _BINDING.search(str(statement)):
                self._aliases[binding[1]] = {int(binding[2])}
                self._variables[int(binding[2])] = binding[1]
                self.bound = True
            elif "constants_" in statement.words:
                self.lost_track = True
            elif self._aliases:
                rest.append(statement)
        # Again until nothing is new, since a loop can carry an alias back to an earlier line.
        known = -1
        while known != self._count_aliases():
            known = self._count_aliases()
            for statement in rest:
                if any(word in self._aliases for word in statement.words):
                    for mention in list(statement.mentions(self._aliases)):
                        self._judge(statement, mention)

    def _count_aliases(self) -> int:
        return sum(map(len, self._aliases.values()))

    def _judge(self, statement: Statement, mention: Mention) -> None:
        if mention.member in _HARMLESS_MEMBERS:
            return
        target = statement.target
        calls = [call for call in mention.calls if call.function not in (*_TRANSPARENT, target)]
        if calls:
            self._judge_call(statement, mention, calls[0])
        elif target is not None:
            self._alias(mention, target)
        elif not re.fullmatch(rf"[\s{{}}]*[\w:]+\s+{mention.variable}\s*", str(statement)):
            self._mark(mention, "the package's source uses them in a way that is not understood")

    def _judge_call(self, statement: Statement, mention: Mention, call: Call) -> None:
        function = call.function
        shim = None if function in self._custom_shims else _SHIM.fullmatch(function)
        if function == _PROXY:
            self._record_use(statement, mention)
        elif function in _HARMLESS_CALLS:
            pass
        elif shim and shim[1] in VIEW_SHIMS:
            for result in statement.results:
                self._alias(mention, result)
        elif shim:
            if shim_writes(shim[1], call.position):
                self._mark(mention, WRITTEN)
        elif mention.member == "data_ptr" and call.argument[:1] == ("(",):
            # A C++ kernel: the pointer is cast to the type of its parameter.
            if call.argument[1:2] != ("const",):
                self._mark(mention, WRITTEN)
        elif (reads := self._read_only.get(function)) is not None:
            if call.position not in reads:
                self._mark(mention, WRITTEN)
        else:
            self._mark(mention, f"the model passes them to {function}, which may write them")

    def _alias(self, mention: Mention, variable: str) -> None:
        if variable == "output_handles":
            self._mark(mention, RETURNED)
        else:
            self._aliases.setdefault(variable, set()).update(self._aliases[mention.variable])

    def _mark(self, mention: Mention, reason: str) -> None:
        for index in self._aliases[mention.variable]:
            self.findings.private.setdefault(index, reason)

    def _record_use(self, statement: Statement, mention: Mention) -> None:
        """An operator's schema says what it writes, and only a client has that schema."""
        try:
            number = re.findall(rf"{_PROXY}\(\s*\w+,\s*(\d+)", str(statement))[0]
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
            direct = mention.variable == self._variables[index]
            named = [name for name, value in given.items() if f'"{mention.variable}"' in value]
            arguments: list[str | None] = [*named] if direct and named else [None]
            self.findings.uses[index].update(OperatorUse(operator, each) for each in arguments)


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
