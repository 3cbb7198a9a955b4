//! The addresses inside a DWARF location expression.

use gimli::{Encoding, Expression, Operation};

use crate::addr::Addr;
use crate::remap::{AddressMap, Reader};

/// Maps the addresses in `copy`, which holds the bytes of `expression`.
pub(super) fn rewrite(expression: Expression<Reader<'_>>, encoding: Encoding, map: &AddressMap, copy: &mut [u8]) {
    for_each_address(expression, encoding, |at, old| {
        copy[at..][..8].copy_from_slice(&map.address(old).0.to_le_bytes())
    });
}

/// Visits each address with its offset. An operation that is not known ends the search: no debugger
/// can evaluate what follows it either.
pub(super) fn for_each_address(
    expression: Expression<Reader<'_>>,
    encoding: Encoding,
    mut visit: impl FnMut(usize, Addr),
) {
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
        let is_wide = expression.0[start] == gimli::DW_OP_const8u.0;
        constant = match operation {
            Operation::UnsignedConstant { value } if is_wide => Some((start, value)),
            _ => None,
        };
        if let Some((opcode, address)) = address {
            visit(opcode + 1, Addr(address));
        }
    }
}
