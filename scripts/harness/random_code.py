"""Random statements of arm64 assembly whose result does not depend on where anything is placed.

The generator tracks what kind of value each register holds, and only emits instructions that are
valid for that kind. All data lies in blocks of one page with the same layout, so any page or
address is safe to use, and a wrong one loads another number. Every number that is loaded goes
into a running checksum in x28; no address does.

A hint is true if the registers that it calls dead are never read again. A false one leaves them
in use. Such a register is dropped where only unknowable control flow leads to its next read,
because a hint is allowed to vouch for that.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

NEAR = [f"_near{index}" for index in range(6)]
FAR = [f"_far{index}" for index in range(5)]
WEAK = "_weak"
CONSTANTS = 16
SHARED_REGISTERS = range(14)
"""What outlined functions and repeated sequences may use."""

# An operation, its register's letter, and its size.
LOADS = [("ldr", "x", 8)] * 4 + [
    *[("ldr", "w", 4), ("ldrb", "w", 1), ("ldrh", "w", 2), ("ldrsb", "x", 1), ("ldrsh", "w", 2), ("ldrsw", "x", 4)],
    *[("ldr", "s", 4), ("ldr", "d", 8), ("ldr", "q", 16)],
]
STORES = [("str", "x", 8), ("str", "w", 4), ("strb", "w", 1), ("strh", "w", 2), ("str", "d", 8)]


@dataclass(frozen=True)
class Value:
    kind: str
    """One of "number", "page" and "address"."""
    block: str = ""
    offset: int = 0
    called_dead: bool = False


NUMBER = Value("number")
State = dict[int, Value]


@dataclass
class Outlined:
    """A function with no calling convention."""

    name: str
    needs: State
    leaves: State
    writes: set[int]


@dataclass
class Code:
    """Straight-line statements, and the bookkeeping that control flow builds on."""

    name: str
    rng: random.Random
    wild: bool
    """Whether to go beyond what a compiler emits: false hints, and ways into a sequence."""
    registers: Sequence[int]
    state: State = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    trailer: list[str] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    held: set[int] = field(default_factory=set)
    last_adrp: dict[int, str] = field(default_factory=dict)
    labels: int = 0

    def emit(self, *lines: str) -> None:
        self.lines += lines

    def label(self) -> str:
        self.labels += 1
        return f"L{self.name}_{self.labels}"

    def labelled(self, instruction: str) -> str:
        label = self.label()
        self.emit(f"{label}:", instruction)
        return label

    def hint(self, kind: str, *labels: str) -> None:
        self.trailer.append(f".loh {kind} {', '.join(labels)}")

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def target(self, *avoid: int) -> int:
        """A register to write."""
        return self.rng.choice([reg for reg in self.registers if reg not in self.held and reg not in avoid])

    def holding(self, kind: str) -> int | None:
        found = [reg for reg, value in self.state.items() if value.kind == kind]
        return self.rng.choice(found) if found else None

    def define(self, reg: int, value: Value | None) -> None:
        """Notes a write. A register with no value is never read."""
        self.written.add(reg)
        self.state.pop(reg, None)
        if value:
            self.state[reg] = value

    def forget(self, registers: Iterable[int]) -> None:
        for reg in registers:
            self.define(reg, None)

    @contextmanager
    def hold(self, *registers: int) -> Iterator[None]:
        added = set(registers) - self.held
        self.held |= added
        yield
        self.held -= added

    def fold(self, reg: int) -> None:
        self.emit(f"eor x28, x{reg}, x28, ror #57")

    def block(self) -> str:
        return self.rng.choice(NEAR + FAR)

    def offset(self) -> int:
        return self.rng.randrange(320, 3760, 16)

    def adrp(self, reg: int, block: str) -> str:
        label = self.labelled(f"adrp x{reg}, {block}@PAGE")
        if self.wild and reg in self.last_adrp and self.chance(0.3):
            self.hint("AdrpAdrp", self.last_adrp[reg], label)
        self.last_adrp[reg] = label
        self.define(reg, Value("page", block))
        return label

    def add(self, reg: int, page: int, block: str, offset: int) -> str:
        self.define(reg, Value("address", block, offset))
        return self.labelled(f"add x{reg}, x{page}, {block}@PAGEOFF+{offset}")

    def make(self, reg: int, value: Value) -> None:
        """Gives a register a value that can stand in for `value`."""
        block = self.block() if self.wild or not value.block else value.block
        if value.kind == "number":
            self.emit(f"lsr x{reg}, x28, #{self.rng.randrange(1, 40)}")
            self.define(reg, NUMBER)
            return
        self.adrp(reg, block)
        if value.kind == "address":
            self.add(reg, reg, block, value.offset)

    def stands_in(self, found: Value | None, wanted: Value) -> bool:
        if found is None or (found.kind, found.offset) != (wanted.kind, wanted.offset):
            return False
        return self.wild or found.kind != "page" or found.block == wanted.block

    def establish(self, wanted: State) -> None:
        for reg, value in wanted.items():
            if not self.stands_in(self.state.get(reg), value) or self.state[reg].called_dead:
                self.make(reg, value)

    def access(self, place: Callable[[int], str], store: bool) -> str:
        """Loads or stores at `place(size)`, and returns the instruction's label."""
        operation, letter, size = self.rng.choice(STORES if store else LOADS)
        vector = letter in "sdq"
        if store:
            self.emit(*["fmov d1, x28"] * vector)
            return self.labelled(f"{operation} {letter}{1 if vector else 28}, {place(size)}")
        reg = self.target()
        label = self.labelled(f"{operation} {letter}{0 if vector else reg}, {place(size)}")
        if vector:
            self.emit(f"mov x{reg}, v0.d[{int(letter == 'q')}]")
        self.define(reg, NUMBER)
        self.fold(reg)
        return label

    def access_page(self, reg: int, block: str, store: bool) -> str:
        offset = self.offset()
        return self.access(lambda size: f"[x{reg}, {block}@PAGEOFF+{offset + size}]", store)

    def access_address(self, reg: int, store: bool, steps: Sequence[int]) -> str:
        step = self.rng.choice(steps)
        return self.access(lambda size: f"[x{reg}, #{step * size}]", store)

    def sequence(self) -> None:
        """One of the hinted shapes, with other work between its instructions."""
        shape = self.rng.choice(["Add", "Add", "Ldr", "Ldr", "AddLdr", "AddStr", "LdrGot", "LdrGotLdr", "LdrGotStr"])
        hinted = self.chance(0.7)
        shared = self.chance(0.5) and (self.wild or not hinted)
        block = self.rng.choice([WEAK, *NEAR, *FAR]) if "Got" in shape else self.block()
        page = self.target()
        address = page if self.chance(0.6) else self.target()
        # A true hint also promises that nothing in between touches either register.
        reserved = [page, address] if hinted and not self.wild else []
        self.forget(reserved)

        def pass_on(reg: int, readable: bool) -> None:
            self.define(reg, replace(self.state[reg], called_dead=hinted) if readable else None)
            with self.hold(reg, *reserved):
                for _ in range(self.rng.choice([0, 0, 0, 1, 2])):
                    self.simple()

        if "Got" in shape:
            labels = [self.labelled(f"adrp x{page}, {block}@GOTPAGE")]
            pass_on(page, False)
            labels.append(self.labelled(f"ldr x{address}, [x{page}, {block}@GOTPAGEOFF]"))
            self.define(address, Value("address", block))
        else:
            labels = [self.adrp(page, block)]
            pass_on(page, shared)
            if shape == "Ldr":
                labels.append(self.access_page(page, block, store=False))
            else:
                labels.append(self.add(address, page, block, self.offset()))
        if shape not in ("Add", "Ldr", "LdrGot"):
            pass_on(address, shared)
            labels.append(self.access_address(address, shape.endswith("Str"), [0, 0, 1, 9]))
        if hinted:
            self.hint(f"Adrp{shape}", *labels)

    def constant(self) -> None:
        """A load from read-only data, which moves when code shrinks."""
        reg, name = self.target(), f"_constant{self.rng.randrange(CONSTANTS)}"
        self.define(reg, None)
        first = self.labelled(f"adrp x{reg}, {name}@PAGE")
        self.hint("AdrpLdr", first, self.access(lambda _: f"[x{reg}, {name}@PAGEOFF]", store=False))

    def new_page(self) -> None:
        """Often the page that the register holds already."""
        reg = self.holding("page")
        if reg is not None and reg in self.registers and reg not in self.held and self.chance(0.4):
            self.adrp(reg, self.state[reg].block)
        else:
            self.adrp(self.target(), self.block())

    def use_page(self) -> None:
        if (reg := self.holding("page")) is None:
            self.new_page()
        elif self.chance(0.4):
            self.add(self.target(), reg, self.state[reg].block, self.offset())
        else:
            self.access_page(reg, self.state[reg].block, self.chance(0.3))

    def use_address(self) -> None:
        if (reg := self.holding("address")) is None:
            self.use_page()
            return
        value, first = self.state[reg], self.target(reg)
        second, form = self.target(reg, first), self.rng.randrange(10)
        if form == 0:
            self.emit(f"ldp x{first}, x{second}, [x{reg}, #16]", f"add x{first}, x{first}, x{second}")
        elif form == 1 and value.offset < 3800 and reg in self.registers and reg not in self.held:
            self.emit(f"ldr x{first}, " + self.rng.choice([f"[x{reg}], #16", f"[x{reg}, #16]!"]))
            self.define(reg, Value("address", value.block, value.offset + 16))
        elif form == 2:
            self.emit(f"and x{second}, x28, #15", f"ldr x{first}, [x{reg}, x{second}, lsl #3]")
        elif form == 3:
            again = self.labelled(f"ldxr x{first}, [x{reg}]")
            self.emit(f"add x{first}, x{first}, x28", f"stxr w{second}, x{first}, [x{reg}]", f"cbnz w{second}, {again}")
        else:
            self.access_address(reg, self.chance(0.3), [0, 1, 2, 15, -1 if value.offset else 3])
            return
        self.forget([second])
        self.define(first, NUMBER)
        self.fold(first)

    def neighbour(self) -> None:
        """An access beside an address that a register holds."""
        reg = self.holding("address")
        block = self.state[reg].block if reg is not None else ""
        block, page = block if block in NEAR + FAR else self.block(), self.target()
        self.adrp(page, block)
        self.access_page(page, block, self.chance(0.3))

    def copy(self) -> None:
        source = self.holding(self.rng.choice(["page", "address"]))
        if source is None:
            return
        value, reg = replace(self.state[source], called_dead=False), self.target()
        other = self.holding(value.kind)
        if other is not None and other != source and self.stands_in(self.state[other], value):
            self.emit(f"tst x28, #{1 << self.rng.randrange(32)}", f"csel x{reg}, x{source}, x{other}, eq")
        elif self.wild and self.chance(0.3):
            self.emit(f"str x{source}, [sp, #-16]!", f"ldr x{reg}, [sp], #16")
        else:
            self.emit(f"mov x{reg}, x{source}")
        self.define(reg, value)

    def arithmetic(self) -> None:
        source, reg = self.holding("number"), self.target()
        left = f"x{28 if source is None else source}"
        form = self.rng.choice(["add {0}, {1}, #77", "mul {0}, {1}, x28", "rbit {0}, {1}", "sub {0}, x28, {1}, lsl #3"])
        self.emit(form.format(f"x{reg}", left))
        self.define(reg, NUMBER)
        self.fold(reg)

    def flags(self) -> None:
        """The flags stay live across a load."""
        self.emit(f"tst x28, #{1 << self.rng.randrange(32)}")
        self.constant()
        self.emit("cinc x28, x28, ne")

    def simple(self) -> None:
        uses = [self.use_page, self.use_address, self.arithmetic] * 3
        self.rng.choice([*uses, self.new_page, self.neighbour, self.copy, self.constant, self.flags])()
