//! All that follows `__text`, and how freely it may move.
//!
//! Sections that are copied keep their distances from their copied neighbours, and so form *runs*.
//! Between the runs lie the sections that change size: the unwind tables and, if the objects
//! account for every reference to them, the constants.

mod biased;
mod constants;

use std::ops::Range;

pub use self::biased::MAX_BIAS;
pub use self::constants::Constants;
use crate::addr::Addr;
use crate::arm64::{ADRP_PAGE, PAGE};
use crate::error::{Result, bail};
use crate::preserve::Preserved;
use crate::read::{Image, Section};
use crate::remap::Unwind;
use crate::shrink::model::code::Code;
use crate::shrink::model::fields::Fields;

/// How much is known of the references to data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mobility {
    /// Every reference has a relocation, so a run may go to any address that keeps its alignment.
    Free,
    /// Page offsets cannot all be found, so a run moves by whole pages of `adrp`.
    Pages,
    /// The program holds an address between two runs, so all data keeps every distance.
    Block,
}

/// The most that may be done to data, if the objects allow it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freedom {
    /// Runs move freely, and equal constants are folded.
    Fold,
    /// Runs move freely.
    Move,
    /// Runs move only by whole pages of `adrp`.
    Pages,
}

/// What becomes of a section.
pub enum Role {
    Text,
    Copied,
    /// An unwind table, which is written anew.
    Table,
    Constants(Constants),
}

pub struct Data<'a> {
    image: &'a Image<'a>,
    pub mobility: Mobility,
    /// The role of each section.
    pub roles: Vec<Role>,
    /// The ranges of data in which every distance stays, ascending.
    pub blocks: Vec<Range<Addr>>,
    /// The pages of `adrp` whose contents all move alike, by whole pages. Ascending.
    pub whole_pages: Vec<Range<Addr>>,
    /// The addresses in `__TEXT` that belong to no run and not to `__text`, ascending.
    pub between_runs: Vec<Range<Addr>>,
}

impl<'a> Data<'a> {
    /// Gives each section its role, and folds the constants if that is allowed.
    ///
    /// `possible_distances` are the numbers that may count from their own place, each with where it would lead.
    pub fn new(
        image: &'a Image<'a>,
        code: &Code,
        fields: &Fields,
        unwind: &Unwind,
        preserved: Option<&Preserved>,
        freedom: Freedom,
        mut possible_distances: impl Iterator<Item = (Addr, Addr)>,
    ) -> Result<Self> {
        let role = |(index, section): (usize, &Section)| match section.name {
            _ if index == 0 => Role::Text,
            b"__gcc_except_tab" if !unwind.rewrites_lsdas() => Role::Copied,
            _ if section.is_unwind_table() => Role::Table,
            _ => Role::Copied,
        };
        let roles = image.sections.iter().enumerate().map(role).collect();
        let (blocks, whole_pages, between_runs) = Default::default();
        let mut data = Self { image, mobility: Mobility::Pages, roles, blocks, whole_pages, between_runs };
        data.between_runs = data.find_between_runs();
        if let Some((preserved, facts)) = preserved.and_then(|preserved| Some((preserved, preserved.data.as_ref()?))) {
            let is_settled = |&at: &Addr| at == image.base() || data.is_in_or_ends_a_section(at);
            if facts.lacks_a_difference || !facts.bounds.iter().all(is_settled) {
                data.mobility = Mobility::Block;
            } else if freedom != Freedom::Pages && !image.sections.iter().any(Section::is_delay_init) {
                // A load helper builds a page for its caller, and no relocation says which slot is meant.
                data.mobility = Mobility::Free;
            }
            if data.mobility == Mobility::Free && freedom == Freedom::Fold {
                for (index, constants) in constants::fold_all(image, code, fields, preserved, facts) {
                    data.roles[index] = Role::Constants(constants);
                }
            }
        } else if preserved.is_none() && unwind.keeps_any_lsda()
            || biased::may_cross(image, &fields.fixups.rebases, &data.between_runs)
        {
            data.mobility = Mobility::Block;
        }
        data.find_blocks();
        let crosses = |(place, target)| image.section_at(target).is_some() && !data.keeps_distance(place, target);
        if preserved.is_none() && possible_distances.any(crosses) {
            data.mobility = Mobility::Block;
        }
        Ok(data)
    }

    pub fn is_copied(&self, section: usize) -> bool {
        matches!(self.roles[section], Role::Copied)
    }

    /// Whether a section starts a run of its own, though a copied section may come just before it.
    pub fn starts_afresh(&self, index: usize) -> bool {
        let (section, previous) = (&self.image.sections[index], &self.image.sections[index.saturating_sub(1)]);
        section.segment != previous.segment || self.mobility != Mobility::Block && section.header.align > PAGE.ilog2()
    }

    /// Whether an address lies in `__text`, or in or at the end of a copied section.
    ///
    /// The end of `__text` does not count, since bodies or padding may come to lie after the last function.
    fn is_in_or_ends_a_section(&self, at: Addr) -> bool {
        let text = self.image.sections[0].range();
        let segment_ends = || self.image.segments.iter().map(|segment| segment.range().end);
        let holds = |(section, role): (&Section, &Role)| {
            let is_last = at == section.range().end && !segment_ends().any(|end| end == at);
            matches!(role, Role::Copied) && (section.range().contains(&at) || is_last)
        };
        text.contains(&at) || at != text.end && self.image.sections.iter().zip(&self.roles).any(holds)
    }

    fn find_between_runs(&self) -> Vec<Range<Addr>> {
        let text = &self.image.sections[0];
        let (mut ranges, mut from, mut is_between) = (Vec::new(), text.range().end, true);
        for (section, role) in self.image.sections.iter().zip(&self.roles).skip(1) {
            if section.segment == text.segment && matches!(role, Role::Copied) {
                ranges.extend(is_between.then_some(from..section.addr));
                // An address just past a run is the end of its last constant.
                from = section.range().end + 1;
            }
            is_between = !matches!(role, Role::Copied);
        }
        ranges.push(from..self.image.segments[text.segment].range().end);
        ranges.retain(|range| !range.is_empty());
        ranges
    }

    fn find_blocks(&mut self) {
        let text = &self.image.sections[0];
        let (mut blocks, mut pages) = (Vec::<Range<Addr>>::new(), Vec::<Range<Addr>>::new());
        let (mut continues, mut keeps_pages) = (false, false);
        for (index, (section, role)) in self.image.sections.iter().zip(&self.roles).enumerate() {
            if self.starts_afresh(index) {
                (continues, keeps_pages) = (false, section.segment != self.image.sections[index - 1].segment);
                pages.extend(keeps_pages.then(|| section.addr.page()..section.addr.page()));
            }
            match (role, blocks.last_mut().filter(|_| continues)) {
                (Role::Copied, Some(block)) => block.end = section.range().end,
                (Role::Copied, None) => blocks.push(section.range()),
                (Role::Constants(constants), _) => blocks.extend(constants.blocks()),
                (Role::Text | Role::Table, _) => {}
            }
            continues = matches!(role, Role::Copied);
            if let Some(pages) = pages.last_mut().filter(|_| keeps_pages) {
                pages.end =
                    if continues { (section.range().end + (ADRP_PAGE - 1)).page() } else { section.addr.page() };
            }
            keeps_pages &= continues;
        }
        if self.mobility != Mobility::Free {
            // Nothing in the later segments changes, so their slack moves with them.
            for segment in self.image.segments.iter().filter(|segment| segment.addr > text.addr) {
                let last = blocks.iter_mut().rfind(|block| segment.range().contains(&block.start));
                last.into_iter().for_each(|block| block.end = segment.range().end);
            }
            pages = vec![(text.range().end + (ADRP_PAGE - 1)).page()..Addr(u64::MAX)];
        }
        (self.blocks, self.whole_pages) = (blocks, pages);
    }

    /// Makes all data move as one block if the program has `taken` any address between two runs. Such an address
    /// may belong to the data on either side, as `table - 640` does.
    ///
    /// No object can refer to the inside of an unwind table, so with `has_objects` an address there must be biased.
    pub fn keep_distances_around(&mut self, taken: &[Addr], unwind: &mut Unwind, has_objects: bool) -> Result<()> {
        for (section, role) in self.image.sections.iter().zip(&mut self.roles) {
            let inside = taken.iter().find(|&&at| section.addr < at && at < section.range().end);
            match (&role, inside) {
                (Role::Table, Some(_)) if section.name == b"__gcc_except_tab" => {
                    unwind.keep_lsdas();
                    *role = Role::Copied;
                }
                (Role::Table, Some(at)) if !has_objects => {
                    bail!(Refused, "it takes the address {at} in {}, which is written afresh", section.full_name())
                }
                _ => {}
            }
        }
        if !taken.is_empty() {
            self.keep_every_distance();
        }
        Ok(())
    }

    pub fn keep_every_distance(&mut self) {
        self.mobility = Mobility::Block;
        self.find_blocks();
    }

    pub fn is_between_runs(&self, at: Addr) -> bool {
        self.between_runs.iter().any(|range| range.contains(&at))
    }

    /// Whether both addresses are past `__text`, with something between them that changes size.
    pub fn lie_in_different_runs(&self, one: Addr, other: Addr) -> bool {
        let run = |at: Addr| (self.between_runs.partition_point(|range| range.end <= at), self.is_between_runs(at));
        one.min(other) >= self.image.sections[0].range().end && run(one) != run(other)
    }

    /// Whether the distance between two addresses outside `__text` stays.
    pub fn keeps_distance(&self, one: Addr, other: Addr) -> bool {
        let header = self.image.base()..self.image.sections[0].addr;
        let block = self.blocks[..self.blocks.partition_point(|block| block.start <= one)].last();
        [Some(&header), block].into_iter().flatten().any(|block| block.contains(&one) && block.contains(&other))
    }

    #[inline]
    pub fn moves_page_whole(&self, at: Addr) -> bool {
        self.whole_pages.iter().any(|pages| pages.contains(&at))
    }

    /// An address from `from` to the end of its page that moves as the data on that page does.
    pub fn first_data_on_page(&self, from: Addr) -> Addr {
        let between = self.between_runs.iter().find(|range| range.contains(&from));
        between.map(|range| range.end).filter(|end| end.page() == from.page()).unwrap_or(from)
    }

    fn constants(&self) -> impl Iterator<Item = &Constants> {
        self.roles.iter().filter_map(|role| if let Role::Constants(constants) = role { Some(constants) } else { None })
    }

    /// The address of the same byte in the constant that stays, or `at` itself if it is in no folded constant.
    #[inline]
    pub fn survivor(&self, at: Addr) -> Addr {
        self.constants().find(|constants| constants.range.contains(&at)).map_or(at, |constants| constants.survivor(at))
    }

    /// Whether an address moves by a multiple of four bytes, as a literal load needs. Every run does.
    pub fn keeps_word_aligned(&self, at: Addr) -> bool {
        let constants = self.constants().find(|constants| constants.range.contains(&at));
        constants.is_none_or(|constants| (constants.offset_of(at) as i64 - (at - constants.range.start)) % 4 == 0)
    }

    /// How many constants are folded.
    pub fn folded_count(&self) -> usize {
        self.constants().map(|constants| constants.folded_count()).sum()
    }

    /// The bytes that folding constants saves.
    pub fn saved(&self) -> u64 {
        self.constants().map(|constants| (constants.range.end - constants.range.start) as u64 - constants.size).sum()
    }
}
