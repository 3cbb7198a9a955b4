"""Random control flow: branches, loops, tables, calls and exceptions around `random_code`."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from .random_code import NUMBER, SHARED_REGISTERS, Code, Outlined, State, Value

CALLER_SAVED = [*range(18), 30]
ARGUMENTS = {0: NUMBER, 1: Value("address", "", 512)}
REPEATED_SEQUENCES = 24


@dataclass
class Body(Code):
    callees: Sequence[str] = ()
    outlined: Sequence[Outlined] = ()
    counter: int | None = None
    """A register kept for a loop."""
    framed: bool = False
    call_sites: list[tuple[str, str | None]] = field(default_factory=list)
    """Each call's label, and its landing pad."""

    def statements(self, count: int, depth: int) -> None:
        choices: list[Callable[[], None]] = [*[self.simple] * 12, *[self.sequence] * 8, self.repeated, self.repeated]
        choices += [self.call_outlined] * 2 * bool(self.outlined)
        choices += [self.call, self.call, self.call_import] * self.framed + [self.enter_pair] * self.wild
        if depth:
            nested = [self.branch, self.branch, self.loop, self.switch, *[self.catch] * self.framed]
            choices += [lambda: self.rng.choice(nested)(depth - 1)] * 5
        for _ in range(count):
            self.rng.choice(choices)()

    def join(self, *others: State) -> None:
        for other in others:
            self.state = {
                reg: replace(value, called_dead=value.called_dead or other[reg].called_dead)
                for reg, value in self.state.items()
                if self.stands_in(other.get(reg), value)
            }

    def unvouched(self) -> State:
        return {reg: value for reg, value in self.state.items() if not value.called_dead}

    def branch_to(self, label: str) -> None:
        bit = self.rng.randrange(60)
        if self.chance(0.5):
            self.emit(f"{self.rng.choice(['tbz', 'tbnz'])} x28, #{bit}, {label}")
        else:
            self.emit(f"tst x28, #{1 << bit}", f"b.eq {label}")

    def branch(self, depth: int) -> None:
        otherwise, end, before = self.label(), self.label(), dict(self.state)
        self.branch_to(otherwise)
        self.statements(self.rng.randint(1, 3), depth)
        taken, self.state, count = self.state, before, self.rng.randint(0, 3)
        self.emit(*[f"b {end}"] * bool(count), f"{otherwise}:")
        self.statements(count, depth)
        self.emit(f"{end}:")
        self.join(taken)

    def loop(self, depth: int) -> None:
        if (counter := self.counter) is None:
            return
        top, self.counter = self.label(), None
        self.emit(f"mov x{counter}, #{self.rng.randint(2, 3)}", f"{top}:")
        self.state = {reg: value for reg, value in self.state.items() if self.chance(0.6)}
        invariant = dict(self.state)
        self.statements(self.rng.randint(2, 4), depth)
        self.establish(invariant)
        self.emit(f"subs x{counter}, x{counter}, #1", f"b.ne {top}")
        self.counter = counter

    def dispatch(self, cases: Sequence[str], span: int, *avoid: int) -> None:
        """Branches to one of four labels, the first of which is followed by `span` lines."""
        index = self.target(*avoid)
        table = self.target(index, *avoid)
        goal, name = self.target(index, table, *avoid), self.label()
        self.emit(f"ubfx x{index}, x28, #{self.rng.randrange(60)}, #2")
        first = self.labelled(f"adrp x{table}, {name}@PAGE")
        self.hint("AdrpAdd", first, self.labelled(f"add x{table}, x{table}, {name}@PAGEOFF"))
        form, section = self.rng.choice(["byte" if span < 256 else "short", "short", "long", "quad"]), ".const"
        if form == "quad":
            self.emit(f"ldr x{goal}, [x{table}, x{index}, lsl #3]")
            section, entries = ".const_data", list(cases)
        elif form == "long":
            base = self.labelled(f"adr x{goal}, L{self.name}_{self.labels + 1}")
            self.emit(f"ldrsw x{index}, [x{table}, x{index}, lsl #2]", f"add x{goal}, x{goal}, x{index}")
            entries = [f"{case}-{base}" for case in cases]
        else:
            load = (
                f"ldrb w{index}, [x{table}, x{index}]"
                if form == "byte"
                else f"ldrh w{index}, [x{table}, x{index}, lsl #1]"
            )
            self.emit(f"adr x{goal}, {cases[0]}", load, f"add x{goal}, x{goal}, x{index}, lsl #2")
            entries = [f"({case}-{cases[0]})>>2" for case in cases]
        self.emit(f"br x{goal}")
        self.trailer += [section, ".p2align 3", f"{name}:", f".{form} {', '.join(entries)}", ".text"]
        self.forget([index, table, goal])

    def switch(self, depth: int) -> None:
        """The cases come first, since their size decides the width of the table."""
        spare = self.rng.sample([reg for reg in self.registers if reg not in self.held], 3)
        self.forget(spare)
        before, outer, self.lines = self.unvouched(), self.lines, []
        cases, end, ends = [self.label() for _ in range(4)], self.label(), []
        self.state = dict(before)
        for case in cases:
            self.emit(f"{case}:")
            self.join(before)
            self.statements(self.rng.randint(1, 2), depth and depth - 1)
            if self.chance(0.8):
                self.emit(f"b {end}")
                ends.append(self.state)
                self.state = dict(before)
        self.join(*ends)
        after, inner, self.lines = dict(self.state), self.lines, outer
        self.dispatch(cases, len(inner), *(reg for reg in self.registers if reg not in spare))
        self.emit(*inner, f"{end}:")
        self.state = after

    def enter_pair(self) -> None:
        """Something else arrives at the second half of a pair, with another page."""
        page, top, middle, block = self.target(), self.label(), self.label(), self.block()
        self.adrp(page, self.block())
        if self.chance(0.75):
            self.branch_to(middle)
        else:
            self.dispatch([top, middle, middle, top], 2, page)
            self.state = self.unvouched()
        self.emit(f"{top}:")
        first = self.adrp(page, block)
        self.emit(f"{middle}:")
        self.hint("AdrpAdd", first, self.add(page, page, block, self.offset()))
        self.access_address(page, False, [0])

    def repeated(self) -> None:
        """One of a few sequences that are the same wherever they stand."""
        rng = random.Random(self.rng.randrange(REPEATED_SEQUENCES))
        copy = Body(self.label(), rng, self.wild, SHARED_REGISTERS)
        copy.constant()
        copy.sequence()
        if rng.random() < 0.3:
            skip = copy.label()
            copy.branch_to(skip)
            copy.emit("add x28, x28, #3", f"{skip}:")
        copy.arithmetic()
        self.emit(*copy.lines)
        self.trailer += copy.trailer
        self.forget(copy.written)
        self.state |= copy.state

    def call_outlined(self) -> None:
        callee = self.rng.choice(self.outlined)
        self.establish(callee.needs)
        self.emit(*([f"bl {callee.name}"] if self.framed else ["mov x14, x30", f"bl {callee.name}", "mov x30, x14"]))
        self.forget([*callee.writes, 16, 17, 30])
        self.state |= {reg: value for reg, value in callee.leaves.items() if reg in callee.writes}

    def function_address(self, reg: int, name: str) -> None:
        first = self.labelled(f"adrp x{reg}, {name}@PAGE")
        self.hint("AdrpAdd", first, self.labelled(f"add x{reg}, x{reg}, {name}@PAGEOFF"))
        self.forget([reg])

    def call(self, pad: str | None = None) -> None:
        callee = self.rng.choice(self.callees) if self.chance(0.5 if pad else 0.97) else "_maybe_throw"
        self.establish(ARGUMENTS)
        if self.chance(0.2):
            self.function_address(8, callee)
            self.finish_call("blr x8", pad)
        else:
            self.finish_call(f"bl {callee}", pad)
        self.define(0, NUMBER)
        self.fold(0)

    def finish_call(self, instruction: str, pad: str | None = None) -> None:
        self.call_sites.append((self.labelled(instruction), pad))
        self.forget(CALLER_SAVED)

    def call_import(self) -> None:
        self.function_address(0, f"_text+{self.rng.randrange(16)}")
        if self.chance(0.7):
            self.finish_call("bl _strlen")
        else:
            first = self.labelled("adrp x9, _strlen@GOTPAGE")
            self.hint("AdrpLdrGot", first, self.labelled("ldr x9, [x9, _strlen@GOTPAGEOFF]"))
            self.finish_call("blr x9")
        self.fold(0)

    def catch(self, depth: int) -> None:
        pad, end = self.label(), self.label()
        self.call(pad)
        caught = {reg: value for reg, value in self.unvouched().items() if reg not in CALLER_SAVED}
        self.statements(self.rng.randint(0, 2), depth)
        returned, self.state = self.state, caught
        self.emit(f"b {end}", f"{pad}:")
        self.finish_call("bl ___cxa_begin_catch")
        self.finish_call("bl ___cxa_end_catch")
        self.statements(self.rng.randint(1, 3), 0)
        self.emit(f"{end}:")
        self.join(returned)
