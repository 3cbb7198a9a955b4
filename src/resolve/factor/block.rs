//! A code block, and relocating it.

use std::collections::HashMap;

use super::{Cpu, Relocation, Type};
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::reloc::Operands;
use crate::resolve::Entry;

/// An element of a block's literal table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Literal {
    /// A tagged value.
    Cell(u64),
    /// The name of a word, a quotation, a C symbol or a library.
    Name(String),
    /// Factor's `f`, which in place of a library means the virtual machine itself.
    False,
}

/// Compiled code with what is needed to fix it up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeBlock {
    /// What the code is for.
    pub cpu: Cpu,
    /// The machine code.
    pub code: Vec<u8>,
    /// Packed entries, as [`Relocation::pack`] makes them.
    pub relocation: Vec<u8>,
    /// The literal table, which the entries' arguments index.
    pub literals: Vec<Literal>,
}

/// Addresses outside the block, by name:
///
/// | Type | Name |
/// |---|---|
/// | [`Type::Primitive`] | `primitive:NUMBER` |
/// | [`Type::Dlsym`] | `dlsym:SYMBOL`, or `dlsym:LIBRARY:SYMBOL` |
/// | [`Type::Dispatch`] | `dispatch:WORD` |
/// | [`Type::Xt`] | `xt:WORD` |
/// | [`Type::StackChain`] | `stack_chain` |
pub type Symbols = HashMap<String, Addr>;

/// What an entry refers to: its name, and the `S` and `A` of its formula.
struct Referent {
    name: String,
    s: Addr,
    a: i64,
}

impl CodeBlock {
    /// Fixes the code up to run at `start`. No field's old content is read, so a block that has
    /// moved, or whose referents have, is simply relocated again. On failure nothing changes.
    pub fn relocate(&mut self, start: Addr, symbols: &Symbols) -> Result<()> {
        self.code = self.resolve("", start, symbols, &mut |_| ())?;
        Ok(())
    }

    /// The code as it must be at `start`. Each relocation is also passed to `emit`.
    pub(super) fn resolve(
        &self,
        file: &str,
        start: Addr,
        symbols: &Symbols,
        emit: &mut dyn FnMut(&Entry),
    ) -> Result<Vec<u8>> {
        let (entries, []) = self.relocation.as_chunks() else {
            bail!(Malformed, "the relocation table has {} bytes, but each entry takes 8", self.relocation.len());
        };
        let mut code = self.code.clone();
        for (index, &packed) in entries.iter().enumerate() {
            let entry = Relocation::unpack(packed, self.cpu).context(|| format!("entry {index}"))?;
            let (kind, p) = (entry.class.row(self.cpu), start + entry.offset.into());
            let place = || format!("code+{:#x}", entry.offset);
            let Referent { name, s, a } =
                self.referent(entry, start, symbols).context(|| format!("{}: {}", place(), entry.target.name()))?;
            let (operands, field) = (
                Operands { s, a, p, ..Operands::default() },
                (entry.offset as usize).wrapping_sub(entry.class.bytes_before_place()),
            );
            kind.apply(&mut code, field, &operands).map_err(|misfit| kind.error(place(), &name, misfit))?;
            emit(&Entry {
                file,
                section: b"code",
                offset: entry.offset.into(),
                kind,
                referent: name.as_bytes(),
                minus: None,
                through: None,
                operands,
                before: &self.code[field..][..kind.field.size],
                after: &code[field..][..kind.field.size],
            });
        }
        Ok(code)
    }

    fn referent(&self, entry: Relocation, start: Addr, symbols: &Symbols) -> Result<Referent> {
        let (argument, index) = (entry.argument, usize::from(entry.argument));
        let name = match entry.target {
            Type::Here => {
                return Ok(Referent {
                    name: "here".into(),
                    s: start + entry.offset.into(),
                    a: argument.cast_signed().into(),
                });
            }
            Type::Label => return Ok(Referent { name: "code".into(), s: start, a: argument.into() }),
            Type::Immediate => {
                let &Literal::Cell(cell) = self.literal(index)? else {
                    bail!(Malformed, "literal {index} is not a cell")
                };
                return Ok(Referent { name: format!("literal:{index}"), s: Addr(cell), a: 0 });
            }
            Type::Primitive => format!("primitive:{argument}"),
            Type::Dlsym if self.literal(index + 1)? == &Literal::False => format!("dlsym:{}", self.name(index)?),
            Type::Dlsym => format!("dlsym:{}:{}", self.name(index + 1)?, self.name(index)?),
            Type::Dispatch => format!("dispatch:{}", self.name(index)?),
            Type::Xt => format!("xt:{}", self.name(index)?),
            Type::StackChain => "stack_chain".into(),
        };
        let &addr = symbols.get(&name).ok_or_else(|| error!(Refused, "undefined symbol {name}"))?;
        Ok(Referent { name, s: addr, a: 0 })
    }

    fn literal(&self, index: usize) -> Result<&Literal> {
        self.literals.get(index).ok_or_else(|| error!(Malformed, "literal {index} does not exist"))
    }

    fn name(&self, index: usize) -> Result<&str> {
        let Literal::Name(name) = self.literal(index)? else { bail!(Malformed, "literal {index} is not a name") };
        Ok(name)
    }
}
