//! The export trie.
//!
//! A node holds an export, if a name ends there, then an edge to each child: a piece of text and
//! the child's offset. Offsets are of variable length, so sizes and offsets depend on each other;
//! both only grow, and a few passes settle them.

use std::ops::Range;

use rayon::prelude::*;

use super::leb128::{push_unsigned, unsigned_size};
use super::padded;
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::runtime::{Export, ExportTarget};

#[derive(Default)]
struct Trie<'e> {
    /// The nodes, with each parent before its children.
    nodes: Vec<Node>,
    edges: Vec<Edge<'e>>,
    /// The encoded exports.
    terminals: Vec<u8>,
}

struct Node {
    terminal: Range<usize>,
    edges: Range<usize>,
    /// The node's size, apart from the offsets of its children.
    fixed_size: usize,
    offset: usize,
}

struct Edge<'e> {
    label: &'e [u8],
    child: usize,
}

/// Encodes `exports`, which may come in any order.
pub fn export_trie(exports: &[Export<'_>], base: Addr) -> Result<Vec<u8>> {
    if exports.is_empty() {
        return Ok(Vec::new());
    }
    let mut sorted: Vec<_> = exports.iter().map(|export| (&*export.name, export)).collect();
    sorted.par_sort_unstable_by_key(|&(name, _)| name);
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!(Malformed, "{} is exported twice", pair[0].0.escape_ascii());
    }
    let mut trie = Trie::build(&sorted, base);
    let size = trie.lay_out();
    Ok(padded(trie.write(size)))
}

impl<'e> Trie<'e> {
    fn build(sorted: &[(&'e [u8], &Export<'_>)], base: Addr) -> Self {
        let mut trie = Self::default();
        // Each item is a group of names that share their first `depth` bytes, and the edge to their node.
        let mut pending = vec![(sorted, 0, None::<usize>)];
        while let Some((mut names, depth, edge)) = pending.pop() {
            if let Some(edge) = edge {
                trie.edges[edge].child = trie.nodes.len();
            }
            let (terminal_start, edges_start, first_child) = (trie.terminals.len(), trie.edges.len(), pending.len());
            if names[0].0.len() == depth {
                push_terminal(&mut trie.terminals, names[0].1, base);
                names = &names[1..];
            }
            let terminal = terminal_start..trie.terminals.len();
            let mut fixed_size = unsigned_size(terminal.len() as u64) + terminal.len() + 1;
            while let Some(&(first, _)) = names.first() {
                let (group, rest) = names.split_at(names.partition_point(|(name, _)| name[depth] == first[depth]));
                let last = group[group.len() - 1].0;
                let shared = first[depth..].iter().zip(&last[depth..]).take_while(|(a, b)| a == b).count();
                pending.push((group, depth + shared, Some(trie.edges.len())));
                trie.edges.push(Edge { label: &first[depth..depth + shared], child: 0 });
                fixed_size += shared + 1;
                names = rest;
            }
            pending[first_child..].reverse();
            trie.nodes.push(Node { terminal, edges: edges_start..trie.edges.len(), fixed_size, offset: 0 });
        }
        trie
    }

    /// Gives each node its offset, and returns the total size.
    fn lay_out(&mut self) -> usize {
        let mut size = 0;
        loop {
            let mut end = 0;
            for index in 0..self.nodes.len() {
                self.nodes[index].offset = end;
                let node = &self.nodes[index];
                // A child comes after its parent, so the parent's offset is a good first guess at the child's.
                let offset_size = |edge: &Edge| unsigned_size(self.nodes[edge.child].offset.max(end) as u64);
                end += node.fixed_size + self.edges[node.edges.clone()].iter().map(offset_size).sum::<usize>();
            }
            if std::mem::replace(&mut size, end) == end {
                return size;
            }
        }
    }

    fn write(&self, size: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(size + 8);
        for node in &self.nodes {
            debug_assert_eq!(out.len(), node.offset);
            push_unsigned(&mut out, node.terminal.len() as u64);
            out.extend_from_slice(&self.terminals[node.terminal.clone()]);
            out.push(node.edges.len() as u8);
            for edge in &self.edges[node.edges.clone()] {
                out.extend_from_slice(edge.label);
                out.push(0);
                push_unsigned(&mut out, self.nodes[edge.child].offset as u64);
            }
        }
        out
    }
}

fn push_terminal(out: &mut Vec<u8>, export: &Export<'_>, base: Addr) {
    push_unsigned(out, export.flags);
    match export.target {
        ExportTarget::Absolute(value) => push_unsigned(out, value),
        ExportTarget::Reexport { library, name } => {
            push_unsigned(out, library);
            out.extend_from_slice(name);
            out.push(0);
        }
        ExportTarget::Address(_) | ExportTarget::Resolver { .. } => {
            export.addresses().for_each(|addr| push_unsigned(out, (addr - base) as u64));
        }
    }
}
