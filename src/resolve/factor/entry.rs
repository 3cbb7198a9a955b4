//! Factor's packed relocation entry.

use crate::error::{Result, error};
use crate::reloc::{Kind, factor as rows};

/// Declares an enum whose values are numbered from 0, each with Factor's name for it.
macro_rules! numbered {
    ($(#[$doc:meta])* $enum:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $enum { $($(#[$about])* $variant,)* }

        impl $enum {
            /// Every value, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in Factor's source.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

numbered! {
    /// What an entry refers to.
    Type {
        /// The primitive whose number is the argument.
        Primitive = "RT_PRIMITIVE",
        /// The C symbol that the argument's literal names, in the library that the next literal names.
        Dlsym = "RT_DLSYM",
        /// The cell that holds the entry point of the word in the argument's literal.
        Dispatch = "RT_DISPATCH",
        /// The entry point of the word or quotation in the argument's literal.
        Xt = "RT_XT",
        /// The place itself, plus the argument as a signed number.
        Here = "RT_HERE",
        /// The start of the code, plus the argument.
        Label = "RT_LABEL",
        /// The argument's literal itself, as a tagged cell.
        Immediate = "RT_IMMEDIATE",
        /// The virtual machine's `stack_chain` variable.
        StackChain = "RT_STACK_CHAIN",
    }
}

numbered! {
    /// How an entry's address is stored.
    Class {
        /// The address, in a cell.
        AbsoluteCell = "RC_ABSOLUTE_CELL",
        /// The address, in 32 bits.
        Absolute = "RC_ABSOLUTE",
        /// The distance from the end of a 32-bit field.
        Relative = "RC_RELATIVE",
        /// The address, in a PowerPC `lis` and the `ori` after it, which is the place.
        AbsolutePpc22 = "RC_ABSOLUTE_PPC_2_2",
        /// The distance, in a PowerPC `bc`.
        RelativePpc2 = "RC_RELATIVE_PPC_2",
        /// The distance, in a PowerPC `b` or `bl`.
        RelativePpc3 = "RC_RELATIVE_PPC_3",
        /// The distance, in an ARM `b` or `bl`.
        RelativeArm3 = "RC_RELATIVE_ARM_3",
        /// The distance from the next instruction, in an ARM `ldr` or `str`.
        IndirectArm = "RC_INDIRECT_ARM",
        /// The distance from `pc`, in an ARM `ldr` or `str`.
        IndirectArmPc = "RC_INDIRECT_ARM_PC",
    }
}

numbered! {
    /// The processor, which decides the size of a cell and the order of bytes in data.
    Cpu {
        /// 32-bit x86.
        X86 = "x86.32",
        /// x86-64.
        X86_64 = "x86.64",
        /// 32-bit PowerPC, which is big-endian.
        PowerPc = "ppc",
        /// 32-bit ARM.
        Arm = "arm",
    }
}

/// One fixup in a code block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    /// What the entry refers to.
    pub target: Type,
    /// How the address is stored.
    pub class: Class,
    /// A number whose meaning depends on the type.
    pub argument: u16,
    /// The place, from the start of the code.
    pub offset: u32,
}

impl Relocation {
    /// The size of a packed entry.
    pub const SIZE: usize = 8;

    /// Reads two 32-bit words in the processor's byte order: the type in bits 7:0, the class in
    /// bits 15:8 and the argument in bits 31:16; and then the offset.
    pub fn unpack(packed: [u8; Self::SIZE], cpu: Cpu) -> Result<Self> {
        let [target, class, low, high, offset @ ..] = little_endian(packed, cpu);
        let unknown = |what, number| error!(Malformed, "relocation {what} {number} does not exist");
        Ok(Self {
            target: *Type::ALL.get(usize::from(target)).ok_or_else(|| unknown("type", target))?,
            class: *Class::ALL.get(usize::from(class)).ok_or_else(|| unknown("class", class))?,
            argument: u16::from_le_bytes([low, high]),
            offset: u32::from_le_bytes(offset),
        })
    }

    /// The inverse of [`Relocation::unpack`].
    pub fn pack(self, cpu: Cpu) -> [u8; Self::SIZE] {
        let first = self.target as u64 | (self.class as u64) << 8 | u64::from(self.argument) << 16;
        little_endian((u64::from(self.offset) << 32 | first).to_le_bytes(), cpu)
    }
}

/// Converts both words of an entry between the processor's byte order and little-endian, in either direction.
fn little_endian(mut packed: [u8; Relocation::SIZE], cpu: Cpu) -> [u8; Relocation::SIZE] {
    if cpu == Cpu::PowerPc {
        packed.chunks_mut(4).for_each(<[u8]>::reverse);
    }
    packed
}

impl Class {
    pub(super) fn row(self, cpu: Cpu) -> &'static Kind {
        match (self, cpu) {
            (Self::AbsoluteCell, Cpu::X86_64) => &rows::ABSOLUTE_CELL64,
            (Self::AbsoluteCell, Cpu::PowerPc) => &rows::ABSOLUTE_CELL32_PPC,
            (Self::AbsoluteCell, _) => &rows::ABSOLUTE_CELL32,
            (Self::Absolute, Cpu::PowerPc) => &rows::ABSOLUTE_PPC,
            (Self::Absolute, _) => &rows::ABSOLUTE,
            (Self::Relative, Cpu::PowerPc) => &rows::RELATIVE_PPC,
            (Self::Relative, _) => &rows::RELATIVE,
            (Self::AbsolutePpc22, _) => &rows::ABSOLUTE_PPC_2_2,
            (Self::RelativePpc2, _) => &rows::RELATIVE_PPC_2,
            (Self::RelativePpc3, _) => &rows::RELATIVE_PPC_3,
            (Self::RelativeArm3, _) => &rows::RELATIVE_ARM_3,
            (Self::IndirectArm, _) => &rows::INDIRECT_ARM,
            (Self::IndirectArmPc, _) => &rows::INDIRECT_ARM_PC,
        }
    }

    /// How many bytes before the place the field starts.
    pub(super) fn bytes_before_place(self) -> usize {
        if self == Self::AbsolutePpc22 { 4 } else { 0 }
    }
}
