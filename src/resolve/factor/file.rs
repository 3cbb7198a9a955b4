//! The text file in which `resolve` takes a code block. `docs/resolve.md` describes it.

use super::{Class, CodeBlock, Cpu, Literal, Relocation, Symbols, Type};
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::read::limits;
use crate::resolve::parse_address;
use crate::text::without_bom;

const MAGIC: &str = "factor-code-block";

pub(super) struct BlockFile {
    pub block: CodeBlock,
    pub base: Addr,
    pub symbols: Symbols,
}

/// Whether the first line that is not blank or a comment opens a code block.
pub(in crate::resolve) fn is_block_file(data: &[u8]) -> bool {
    let mut lines = without_bom(data).split(|byte| matches!(byte, b'\n' | b'\r'));
    let first = lines.find(|line| !matches!(line.trim_ascii(), [] | [b'#', ..]));
    first.is_some_and(|line| line.trim_ascii().starts_with(MAGIC.as_bytes()))
}

impl BlockFile {
    pub fn parse(data: &[u8]) -> Result<Self> {
        limits::TEXT.admit(data.len())?;
        let text = str::from_utf8(without_bom(data)).map_err(|cause| error!(Malformed, "not UTF-8 text: {cause}"))?;
        let lines = text.lines().flat_map(|line| line.split('\r')).map(words);
        let mut lines = (1..).zip(lines).filter(|(_, words)| !words.is_empty());
        let cpu = match lines.next().unwrap_or_default().1[..] {
            [MAGIC, "1", cpu] => named(Cpu::ALL, Cpu::name, cpu)?,
            [MAGIC, version, _] => bail!(Refused, "version {version} of the code block format is not supported"),
            _ => bail!(Malformed, "the first line is not `{MAGIC} 1 CPU`"),
        };
        let block = CodeBlock { cpu, code: Vec::new(), relocation: Vec::new(), literals: Vec::new() };
        let mut file = Self { block, base: Addr(0), symbols: Symbols::new() };
        lines.try_for_each(|(number, words)| file.add(&words).context(|| format!("line {number}")))?;
        Ok(file)
    }

    fn add(&mut self, words: &[&str]) -> Result<()> {
        let block = &mut self.block;
        match *words {
            ["base", addr] => self.base = Addr(number(addr)?),
            ["define", name, addr] => {
                if self.symbols.insert(name.into(), Addr(number(addr)?)).is_some() {
                    bail!(Refused, "duplicate symbol {name}");
                }
            }
            ["code", ref bytes @ ..] => append_hex(&mut block.code, bytes)?,
            ["packed", ref bytes @ ..] => append_hex(&mut block.relocation, bytes)?,
            ["literal", "cell", value] => block.literals.push(Literal::Cell(number(value)?)),
            ["literal", "name", name] => block.literals.push(Literal::Name(name.into())),
            ["literal", "f"] => block.literals.push(Literal::False),
            ["entry", offset, target, class, argument] => {
                let (target, class) = (named(Type::ALL, Type::name, target)?, named(Class::ALL, Class::name, class)?);
                let offset = number(offset)?
                    .try_into()
                    .map_err(|_| error!(Malformed, "offset {offset} does not fit 32 bits"))?;
                let value = number(argument)?.cast_signed();
                let fitted =
                    if target == Type::Here { i16::try_from(value).map(i16::cast_unsigned) } else { value.try_into() };
                let argument = fitted.map_err(|_| error!(Malformed, "argument {argument} does not fit 16 bits"))?;
                block.relocation.extend(Relocation { target, class, argument, offset }.pack(block.cpu));
            }
            _ => bail!(
                Malformed,
                "`{}` is not a well-formed base, define, code, literal, entry or packed line",
                words.join(" ")
            ),
        }
        Ok(())
    }
}

/// The words of a line, without its comment. Factor's names may hold `#`, so a comment starts only at a `#`
/// that stands alone or opens the line.
fn words(line: &str) -> Vec<&str> {
    let is_comment = line.trim_start().starts_with('#');
    line.split_whitespace().take_while(|&word| !is_comment && word != "#").collect()
}

fn named<T: Copy>(all: &[T], name_of: fn(T) -> &'static str, word: &str) -> Result<T> {
    let names = || all.iter().map(|&value| name_of(value)).collect::<Vec<_>>().join(", ");
    all.iter()
        .copied()
        .find(|&value| name_of(value) == word)
        .ok_or_else(|| error!(Malformed, "`{word}` is not one of {}", names()))
}

/// Parses a number. A negative one is returned in two's complement.
fn number(word: &str) -> Result<u64> {
    let magnitude = word.strip_prefix('-');
    let Addr(value) =
        parse_address(magnitude.unwrap_or(word)).ok_or_else(|| error!(Malformed, "`{word}` is not a number"))?;
    Ok(if magnitude.is_some() { value.wrapping_neg() } else { value })
}

fn append_hex(bytes: &mut Vec<u8>, words: &[&str]) -> Result<()> {
    for word in words {
        for pair in word.as_bytes().chunks(2) {
            let digit = |index: usize| char::from(*pair.get(index)?).to_digit(16);
            let (high, low) =
                digit(0).zip(digit(1)).ok_or_else(|| error!(Malformed, "`{word}` is not bytes in hexadecimal"))?;
            bytes.push((high << 4 | low) as u8);
        }
    }
    Ok(())
}
