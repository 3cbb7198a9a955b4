"""A whole random program. It runs each function a few times, and prints a checksum for each."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from .random_code import CONSTANTS, FAR, NEAR, NUMBER, SHARED_REGISTERS, WEAK, Outlined, Value
from .random_flow import ARGUMENTS, Body

LEVELS = 4
"""A function calls only those of lower levels, which bounds the work."""
RUNS = 6


def prologue(pairs: int, precise: bool) -> list[str]:
    """A standard frame. CFI that is precise at every instruction has no compact encoding."""
    size = 16 * (pairs + 1)
    saved = [(20 + 2 * pair, 19 + 2 * pair) for pair in reversed(range(pairs))] + [(29, 30)]
    lines = [f"stp x{saved[0][0]}, x{saved[0][1]}, [sp, #-{size}]!", *[f".cfi_def_cfa_offset {size}"] * precise]
    lines += [f"stp x{low}, x{high}, [sp, #{16 * slot}]" for slot, (low, high) in enumerate(saved) if slot]
    lines += [f"add x29, sp, #{size - 16}", ".cfi_def_cfa w29, 16"]
    order = [30, 29, *range(19, 19 + 2 * pairs)]
    return lines + [f".cfi_offset w{reg}, {-8 * slot}" for slot, reg in enumerate(order, 1)]


def epilogue(pairs: int, precise: bool) -> list[str]:
    size = 16 * (pairs + 1)
    saved = [(20 + 2 * pair, 19 + 2 * pair) for pair in reversed(range(pairs))] + [(29, 30)]
    lines = [f".cfi_def_cfa wsp, {size}"] * precise
    lines += [f"ldp x{low}, x{high}, [sp, #{16 * slot}]" for slot, (low, high) in enumerate(saved) if slot]
    lines += [f"ldp x{saved[0][0]}, x{saved[0][1]}, [sp], #{size}", *[".cfi_def_cfa_offset 0"] * precise]
    return lines + [f".cfi_restore w{reg}" for pair in saved for reg in pair] * precise


def exception_table(name: str, sites: Sequence[tuple[str, str | None]]) -> list[str]:
    """An LSDA in which every landing pad catches everything."""
    start = f"L{name}_start"
    lines = [".section __TEXT,__gcc_except_tab", ".p2align 2", f"GCC_except_table{name}:", f"L{name}_lsda:"]
    lines += [".byte 255, 155", f".uleb128 L{name}_types-L{name}_header", f"L{name}_header:", ".byte 1"]
    lines += [f".uleb128 L{name}_actions-L{name}_sites", f"L{name}_sites:"]
    lines += [f".uleb128 {call}-{start}, 4, " + (f"{pad}-{start}, 1" if pad else "0, 0") for call, pad in sites]
    return [*lines, f"L{name}_actions:", ".byte 1, 0", ".p2align 2", ".long 0", f"L{name}_types:", ".text"]


def function(body: Body, before: Sequence[str] = (), after: Sequence[str] = ("ret",)) -> list[str]:
    name, catches = body.name, any(pad for _, pad in body.call_sites)
    lines = [f".globl {name}", f".private_extern {name}", ".p2align 2", f"{name}:", f"L{name}_start:", ".cfi_startproc"]
    lines += [".cfi_personality 155, ___gxx_personality_v0", f".cfi_lsda 16, L{name}_lsda"] * catches
    lines += [*before, *body.lines, *after, ".cfi_endproc", *body.trailer]
    if catches:
        place = {line: index for index, line in enumerate(body.lines)}
        lines += exception_table(name, sorted(body.call_sites, key=lambda site: place[f"{site[0]}:"]))
    return lines


@dataclass(frozen=True)
class Recipe:
    """All that decides a function's code, so that it can be made twice."""

    seed: int
    callees: Sequence[str]


@dataclass
class Program:
    rng: random.Random
    wild: bool
    lines: list[str] = field(default_factory=lambda: [".text"])
    outlined: list[Outlined] = field(default_factory=list)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    twins: list[tuple[str, str]] = field(default_factory=list)

    def plain_body(self, name: str) -> Body:
        return Body(name, self.rng, self.wild, SHARED_REGISTERS)

    def add_outlined(self) -> None:
        body = self.plain_body(f"_OUTLINED_FUNCTION_{len(self.outlined)}")
        kinds = [NUMBER, Value("page", body.block()), Value("address", body.block(), body.offset())]
        needs = dict(zip(self.rng.sample(SHARED_REGISTERS, 3), kinds, strict=True))
        body.state = dict(needs)
        for _ in range(self.rng.randint(1, 4)):
            self.rng.choice([body.simple, body.simple, body.sequence])()
        last = "ret"
        if self.outlined and body.chance(0.25):
            body.outlined, body.framed = self.outlined, True
            body.call_outlined()
            last = body.lines.pop().replace("bl ", "b ")
        self.lines += function(body, after=[last])
        self.outlined.append(Outlined(body.name, needs, body.state, body.written))

    def add_function(self, name: str, recipe: Recipe, last_constant: int = 0) -> None:
        rng = random.Random(recipe.seed)
        pairs, precise, framed = rng.randint(0, 4), rng.random() < 0.4, bool(recipe.callees)
        body = Body(
            name, rng, self.wild, [*SHARED_REGISTERS, 16, 17], dict(ARGUMENTS), outlined=self.outlined, counter=15
        )
        if framed:
            saved = list(range(19, 19 + 2 * pairs))
            body.callees, body.framed, body.counter = recipe.callees, True, saved.pop() if saved else None
            body.registers = [*range(18), *saved, *[30] * (rng.random() < 0.2)]
        body.statements(rng.randint(2, 14), depth=2)
        constant = f"_constant{last_constant}"
        body.emit(f"adrp x0, {constant}@PAGE", f"ldr x0, [x0, {constant}@PAGEOFF]")
        body.define(0, NUMBER)
        last = "ret"
        if framed and body.chance(0.2):
            body.make(1, ARGUMENTS[1])
            last = f"b {rng.choice(recipe.callees)}"
        before, after = (prologue(pairs, precise), epilogue(pairs, precise)) if framed else ([], [])
        self.lines += function(body, before, [*after, last])
        self.recipes[name] = recipe

    def add_functions(self, count: int) -> None:
        for _level in range(LEVELS):
            callees, names = list(self.recipes), list[str]()
            for _ in range(count // LEVELS):
                name = f"_f{len(self.recipes)}"
                if names and self.rng.random() < 0.1:
                    # The same again, or the same but for one referent.
                    original = self.rng.choice(names)
                    self.add_function(name, self.recipes[original], self.rng.choice([0, 0, 1]))
                    self.twins.append((original, name))
                else:
                    self.add_function(name, Recipe(self.rng.getrandbits(64), callees))
                names.append(name)

    def add_recursive_group(self, first: str, second: str, step: int) -> None:
        for name, other, amount in ((first, second, 5), (second, first, step)):
            body = self.plain_body(name)
            body.emit("ands x0, x0, #7", f"b.eq L{name}_done", "sub x0, x0, #1", f"add x28, x28, #{amount}")
            body.emit("ror x28, x28, #9", f"b {other}", f"L{name}_done:")
            self.lines += function(body)

    def add_comparisons(self) -> None:
        """Equal functions have to keep distinct addresses."""
        body = self.plain_body("_compare")
        for first, second in self.twins[::2]:
            body.function_address(8, first)
            body.function_address(9, self.rng.choice([first, second, second]))
            body.emit("cmp x8, x9", "cset x0, eq")
            body.fold(0)
        self.lines += function(body)

    def add_thrower(self) -> None:
        body = self.plain_body("_maybe_throw")
        body.emit("tbz x28, #11, Lcalm", "mov w0, #4", "bl ___cxa_allocate_exception", "adrp x1, __ZTIi@GOTPAGE")
        body.emit("ldr x1, [x1, __ZTIi@GOTPAGEOFF]", "mov x2, #0", "bl ___cxa_throw", "Lcalm:")
        self.lines += function(body, prologue(0, False), [*epilogue(0, False), "ret"])

    def add_runner(self, name: str) -> None:
        """Direct calls, since a table of pointers would take every function's address."""
        body = self.plain_body(f"_run{name}")
        pad, top, caught = body.label(), body.label(), body.label()
        body.emit(f"mov x19, #{RUNS}", f"{top}:", "mul x28, x28, x27", "add x28, x28, x19", "mov x0, x28")
        body.make(1, ARGUMENTS[1])
        body.emit(*(f"mov x{reg}, #0" for reg in self.rng.sample(range(2, 18), 4)))
        body.finish_call(f"bl {name}", pad)
        body.fold(0)
        body.emit(f"{caught}:", "subs x19, x19, #1", f"b.ne {top}")
        body.function_address(0, f"L{name}_name")
        body.finish_call("bl _print")
        body.emit(f"b L{name}_ran", f"{pad}:")
        body.finish_call("bl ___cxa_begin_catch")
        body.finish_call("bl ___cxa_end_catch")
        body.emit(f"b {caught}", f"L{name}_ran:")
        body.trailer += [".cstring", f"L{name}_name:", f'.asciz "{name} %lx\\n"', ".text"]
        self.lines += function(body, prologue(1, False), [*epilogue(1, False), "ret"])

    def add_main(self, names: Sequence[str]) -> None:
        printer = self.plain_body("_print")
        printer.emit("str x28, [sp, #-16]!", "bl _printf", "mov x0, #0", "bl _fflush", "add sp, sp, #16")
        self.lines += function(printer, prologue(0, False), [*epilogue(0, False), "ret"])

        main = self.plain_body("_main")
        main.emit("mov x27, #0x7f2d", "movk x27, #0x4c95, lsl #16", "movk x27, #0x5851, lsl #48", "mov x28, #1")
        for block in [*NEAR, *FAR, WEAK]:
            main.emit(f"adrp x8, {block}@GOTPAGE", f"ldr x8, [x8, {block}@GOTPAGEOFF]", "mov x9, #512")
            fill = main.labelled("madd x28, x28, x27, x27")
            main.emit("eor x10, x28, x28, lsr #32", "str x10, [x8], #8", "subs x9, x9, #1", f"b.ne {fill}")
        main.emit(*(f"bl _run{name}" for name in names), "mov w0, #0")
        self.lines += function(main, prologue(5, False), [*epilogue(5, False), "ret"])

    def add_data(self) -> None:
        self.lines += [".const", ".p2align 4"]
        for index in range(CONSTANTS):
            self.lines += [f"_constant{index}:", f".quad {self.rng.getrandbits(63)}, {self.rng.getrandbits(63)}"]
        self.lines += ["_text:", '.asciz "a text to take the length of"']
        self.lines += [".data", ".p2align 12", f".globl {WEAK}", f".weak_definition {WEAK}", f"{WEAK}:", ".space 4096"]
        # These references keep lld from relaxing the blocks' GOT loads.
        self.lines += ["_slots:", *(f".long {block}@GOT-." for block in NEAR[:3] + FAR[:3])]
        # With the smaller gap, the far blocks are within 1 MiB of only some functions.
        sizes = dict.fromkeys(NEAR, 4096) | {"_gap": self.rng.choice([0xE0000, 0x200000])} | dict.fromkeys(FAR, 4096)
        for name, size in sizes.items():
            self.lines += [f".globl {name}", f".zerofill __DATA,__bss,{name},{size},12"]


def generate(seed: int, functions: int, wild: bool) -> str:
    """The assembly source. Unless it is `wild`, it keeps to what a compiler emits."""
    program = Program(random.Random(seed), wild)
    for _ in range(max(4, functions // 8)):
        program.add_outlined()
    program.add_functions(functions)
    for group, step in enumerate((7, 7, 9)):
        program.add_recursive_group(f"_ping{group}", f"_pong{group}", step)
    program.add_comparisons()
    program.add_thrower()
    names = [*program.recipes, "_ping0", "_ping1", "_ping2", "_compare"]
    for name in names:
        program.add_runner(name)
    program.add_main(names)
    program.add_data()
    return "\n".join([*program.lines, ".subsections_via_symbols", ""])
