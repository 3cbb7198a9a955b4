//! Decides who owns each piece, by following references from the pieces that have names.

use foldhash::HashMap;
use rayon::prelude::*;

use super::labels::Labels;
use super::pieces::{Pieces, Start};
use super::references::{Kind, Reference};
use super::sections::{Content, Offset, Sections};
use super::tables::Tables;
use crate::addr::Addr;
use crate::read::Symbol;
use crate::size::model::{File, NO_GROUP, Name, Owner, Text, is_ours};
use crate::size::names::Lineage;

const IMPORTS: &str = "[imports]";
const UNNAMED: &str = "[unnamed functions]";

/// A file that has its owners, and no charges yet.
pub struct Owners<'a> {
    pub file: File,
    pub pieces: Pieces,
    /// `None` for a piece that nothing refers to.
    of_piece: Vec<Option<u32>>,
    /// The owners that have no piece under their name: imports, and variables that start as zeros.
    unplaced: HashMap<&'a [u8], u32>,
    sections: &'a Sections<'a>,
}

/// The named owners from which references lead to a piece.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Users {
    None,
    One(u32),
    InGroup(Text),
    Many,
}

/// The references to pieces that have no name, by the piece that they come from.
struct Graph {
    /// Each edge is `(from, to)`, and they are sorted by `from`.
    edges: Vec<(u32, u32)>,
    /// Where each piece's edges start, and then where the last ends.
    first_edge: Vec<u32>,
}

impl<'a> Owners<'a> {
    pub fn find(
        sections: &'a Sections<'a>,
        labels: &Labels,
        tables: &Tables<'a>,
        pieces: Pieces,
        references: &[Reference],
    ) -> Self {
        let placed = || place_owners(sections, labels, &pieces);
        let ((file, of_piece), graph) = rayon::join(placed, || Graph::new(&pieces, references));
        let mut owners = Self { file, pieces, of_piece, unplaced: HashMap::default(), sections };
        owners.give_slots_to_their_symbols(tables);
        if !labels.unnamed_functions.is_empty() {
            owners.group_unnamed_functions(&graph);
        }
        owners.give_anonymous_pieces_to_their_users(&graph);
        owners
    }

    pub fn of_piece(&self, piece: usize) -> Option<u32> {
        self.of_piece[self.pieces.heads[piece] as usize]
    }

    /// The owner of the byte at an address.
    #[inline]
    pub fn at(&self, addr: Addr) -> Option<u32> {
        self.of_piece(self.pieces.at(self.sections.offset_of(addr)?))
    }

    /// The owner of a symbol's bytes. A symbol that has none in the file becomes an owner itself.
    pub fn of_symbol(&mut self, symbol: &Symbol, name: &'a [u8]) -> Option<u32> {
        if let Some(offset) = symbol.addr().and_then(|addr| self.sections.offset_of(addr)) {
            return self.of_piece(self.pieces.at(offset));
        }
        let file = &mut self.file;
        Some(*self.unplaced.entry(name).or_insert_with(|| {
            let imported = || Lineage { group: Some(IMPORTS.into()), ..Lineage::default() };
            let owner = symbol_owner(file, name, if symbol.section == 0 { imported() } else { Lineage::of(name) });
            file.add(owner)
        }))
    }

    /// Many functions may use a stub or a GOT slot, so it is charged to the symbol that it leads to.
    fn give_slots_to_their_symbols(&mut self, tables: &Tables<'a>) {
        for part in &self.sections.parts {
            let Content::Slots(size) = part.content else { continue };
            for (offset, entry) in
                part.range.clone().step_by(size as usize).zip(part.section.header.reserved1 as usize..)
            {
                let owner = match tables.indirect_symbol(entry) {
                    Some(symbol) => self.of_symbol(&symbol, tables.symbols.name(&symbol)),
                    None => tables.fixups.rebase_at(part.addr_of(offset)).and_then(|rebase| self.at(rebase.target)),
                };
                self.of_piece[self.pieces.at(offset)] = owner;
            }
        }
    }

    /// An unnamed function joins the group of the named ones that lead to it, if they have one in common.
    fn group_unnamed_functions(&mut self, graph: &Graph) {
        let owners = &mut self.file.owners;
        let is_named = |piece: &usize| self.pieces.starts[*piece].1 == Start::Named;
        let mut pending: Vec<_> = (0..self.of_piece.len()).filter(is_named).collect();
        let mut users = vec![Users::None; self.of_piece.len()];
        pending.iter().for_each(|&piece| users[piece] = self.of_piece[piece].map_or(Users::None, Users::One));
        // The loop ends because a piece's `Users` only moves towards `Many`, so it changes at most three times.
        while let Some(from) = pending.pop() {
            for to in graph.targets(from) {
                let merged = users[to].merge(users[from], owners);
                if std::mem::replace(&mut users[to], merged) != merged {
                    pending.push(to);
                }
            }
        }
        for (piece, _) in self.pieces.starts.iter().enumerate().filter(|(_, start)| start.1 == Start::UnnamedFunction) {
            let Some(function) = self.of_piece[piece].map(|owner| owner as usize) else { continue };
            if let Users::One(user) = users[piece] {
                owners[function].name = Name::Unnamed { user: Some(user) };
                owners[function].scope = owners[user as usize].scope;
            }
            if let Some(group) = users[piece].group(owners).filter(|&group| !is_ours(&self.file.texts[group])) {
                owners[function].group = group;
            }
        }
    }

    /// A piece goes to the owner that is fewest references away. Of several, it goes to the one with
    /// the name that sorts first, which is likely to be the same in the next build.
    fn give_anonymous_pieces_to_their_users(&mut self, graph: &Graph) {
        let rank = |owner: u32| match &self.file.owners[owner as usize].name {
            Name::Symbol(name) => (false, &**name, owner),
            _ => (true, &[][..], owner),
        };
        let mut is_settled: Vec<_> = self.of_piece.iter().map(Option::is_some).collect();
        let mut frontier: Vec<_> = (0..is_settled.len()).filter(|&piece| is_settled[piece]).collect();
        while !frontier.is_empty() {
            let mut next = Vec::new();
            for from in frontier {
                let claimant = self.of_piece[from].expect("the frontier has owners");
                for to in graph.targets(from).filter(|&to| !is_settled[to]) {
                    match self.of_piece[to] {
                        None => next.push(to),
                        Some(holder) if holder == claimant || rank(holder) < rank(claimant) => continue,
                        Some(_) => {}
                    }
                    self.of_piece[to] = Some(claimant);
                }
            }
            next.iter().for_each(|&piece| is_settled[piece] = true);
            frontier = next;
        }
    }
}

/// Makes an owner of each symbol and each unnamed function, in the order of their addresses.
/// Returns the file that holds them, and the owner of each piece so far.
fn place_owners(sections: &Sections, labels: &Labels, pieces: &Pieces) -> (File, Vec<Option<u32>>) {
    let lineages: Vec<_> = labels.named.par_iter().map(|(_, name)| Lineage::of(name)).collect();
    let (mut file, mut named) = (File::default(), labels.named.iter().zip(&labels.aliases).zip(lineages));
    let unnamed = file.texts.add(UNNAMED);
    file.owners.reserve(labels.named.len() + labels.unnamed_functions.len());
    let place = |&(offset, start): &(Offset, Start)| {
        let owner = match start {
            Start::Named => {
                let (((_, name), &aliases), lineage) = named.next().expect("each label starts a piece");
                Owner { aliases, ..symbol_owner(&mut file, name, lineage) }
            }
            Start::UnnamedFunction => Owner::new(Name::Unnamed { user: None }, unnamed),
            _ => return None,
        };
        let addr = sections.at(offset).addr_of(offset);
        let library = labels.library_at(addr).map(|name| file.texts.add(&String::from_utf8_lossy(name)));
        Some(file.add(Owner { addr: Some(addr), library, ..owner }))
    };
    let of_piece = pieces.starts.iter().map(place).collect();
    (file, of_piece)
}

fn symbol_owner(file: &mut File, name: &[u8], Lineage { group, scope, generic }: Lineage) -> Owner {
    let group = file.texts.add(group.as_deref().unwrap_or(NO_GROUP));
    let [scope, generic] = [scope, generic].map(|text| text.map(|text| file.texts.add(&text)));
    Owner { scope, generic, ..Owner::new(Name::Symbol(name.into()), group) }
}

impl Users {
    fn group(self, owners: &[Owner]) -> Option<Text> {
        match self {
            Self::One(owner) => Some(owners[owner as usize].group),
            Self::InGroup(group) => Some(group),
            Self::None | Self::Many => None,
        }
    }

    fn merge(self, other: Self, owners: &[Owner]) -> Self {
        if self == Self::None || self == other {
            return other;
        }
        self.group(owners).filter(|&group| other.group(owners) == Some(group)).map_or(Self::Many, Self::InGroup)
    }
}

impl Graph {
    fn new(pieces: &Pieces, references: &[Reference]) -> Self {
        let head = |offset: Offset| pieces.heads[pieces.at(offset)];
        let edge = |&Reference { from, to: target, kind }: &Reference| {
            let to = head(target);
            let (offset, start) = pieces.starts[to as usize];
            (start != Start::Named && (kind != Kind::Guess || offset == target)).then(|| (head(from), to))
        };
        let mut edges: Vec<_> = references.par_iter().filter_map(edge).collect();
        // The edges from code are in order already, which a stable sort makes use of.
        edges.sort_by_key(|&(from, _)| from);
        let mut first_edge = vec![0; pieces.starts.len() + 1];
        edges.iter().for_each(|&(from, _)| first_edge[from as usize + 1] += 1);
        (1..first_edge.len()).for_each(|piece| first_edge[piece] += first_edge[piece - 1]);
        Self { edges, first_edge }
    }

    fn targets(&self, from: usize) -> impl Iterator<Item = usize> {
        self.edges[self.first_edge[from] as usize..self.first_edge[from + 1] as usize]
            .iter()
            .map(|edge| edge.1 as usize)
    }
}
