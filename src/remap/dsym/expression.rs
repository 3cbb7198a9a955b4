//! The addresses inside a DWARF location expression.

use gimli::{Encoding, Expression, Operation};

use crate::addr::Addr;
use crate::remap::{AddressMap, Reader};

/// Maps the addresses in `copy`, which holds the bytes of `expression`. An operation that is not
/// known ends the work: no debugger can evaluate what follows it either.
pub(super) fn rewrite(expression: Expression<Reader<'_>>, encoding: Encoding, map: &AddressMap, copy: &mut [u8]) {
    let mut operations = expression.operations(encoding);
    // A thread-local variable is a constant, its descriptor's address, then an operation that uses it.
    let mut constant = None;
    loop {
        let start = operations.offset_from(&expression);
        let Ok(Some(operation)) = operations.next() else { return };
        let address = match operation {
            Operation::Address { address } => Some((start, address)),
            Operation::TLS => constant,
            _ => None,
        };
        constant = match operation {
            Operation::UnsignedConstant { value } if copy[start] == gimli::DW_OP_const8u.0 => Some((start, value)),
            _ => None,
        };
        if let Some((opcode, old)) = address {
            copy[opcode + 1..][..8].copy_from_slice(&map.address(Addr(old)).0.to_le_bytes());
        }
    }
}
