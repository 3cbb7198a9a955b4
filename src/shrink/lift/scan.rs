//! Reads one atom: which words refer to an address, and whether its inside may move.
//!
//! A distance that the assembler folded into a number is recorded nowhere. But it is useless
//! without an address to add it to, so a function is safe to change if no address inside it is ever
//! built. That covers jump tables and computed branches of every shape without recognising them.

use std::cell::OnceCell;
use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::{
    ADRP_PAGE, Flow, Insn, ends_type_check, is_adrp, is_table_entry, is_unallocated, loads_table_word,
    page_offset_field,
};
use crate::error::{Result, bail, in_order};
use crate::graph::Graph;
use crate::graph::dispatch::{Dispatch, Recogniser, calls_relative_pointer, sum_before};
use crate::preserve::{InstructionField, InstructionTarget, Preserved, TargetReader};
use crate::read::{Image, UnmarkedData};
use crate::shrink::lift::jump_tables::TableSearch;
use crate::shrink::lift::{pages, stored_distances};
use crate::shrink::model::atoms::{Atom, Atoms, has_objects, input_section};
use crate::shrink::model::code::{Code, within};
use crate::shrink::model::data::{Data, MAX_BIAS, Mobility};
use crate::shrink::model::jump_table::JumpTable;
use crate::shrink::model::op::Op;
use crate::shrink::model::reason::{Reason, Reasons};

/// What the scan of every atom needs. Each list is sorted.
pub struct Surroundings<'a> {
    pub image: &'a Image<'a>,
    pub preserved: Option<&'a Preserved>,
    pub text: Range<Addr>,
    pub text_atoms: &'a Atoms,
    /// Words in code that are known to be data.
    pub data_words: &'a [Addr],
    pub unmarked: &'a UnmarkedData,
    pub pads: &'a [Addr],
    pub data: &'a Data<'a>,
}

/// What the scan finds in one atom.
#[derive(Default, PartialEq)]
pub struct Findings {
    /// Why the atom is rigid, including the reasons that were known before the scan.
    pub reasons: Reasons,
    /// Whether the atom checks the word before a function that it calls, as under `-fsanitize=kcfi`.
    pub checks_prefix: bool,
    /// The words that do not mean what they decode as.
    pub ops: Vec<(Addr, Op)>,
    /// The addresses in `__text` that the atom builds or loads from, except in its dispatches.
    pub taken: Vec<Addr>,
    /// The addresses in `__text` that the atom counts a distance from.
    pub held: Vec<Addr>,
    /// The atom's branch targets outside itself, except those of a `b` or `bl` to the start of an atom.
    pub entered: Vec<Addr>,
    /// The pairs of addresses whose distance must stay, because a word of the atom or of its data may hold it.
    pub spans: Vec<Range<Addr>>,
    pub tables: Vec<JumpTable>,
    /// The start of each range of unnamed data that the atom refers to, once for each reference. Sorted.
    pub unnamed: Vec<Addr>,
    /// The addresses that the atom builds between the runs of data.
    pub between_runs: Vec<Addr>,
}

struct Scan<'a> {
    around: &'a Surroundings<'a>,
    code: &'a Code<'a>,
    range: &'a Range<Addr>,
    graph: Graph<'a>,
    /// `None` where there are no objects to ask, so that every word is taken for an instruction.
    objects: Option<&'a Preserved>,
    relocations: &'a [InstructionTarget],
    /// Pairs of an instruction and the address in `__text` that it builds or loads from.
    built: Vec<(Addr, Addr)>,
    /// Each `br`.
    indirect: Vec<Addr>,
    has_indirect_call: bool,
    may_have_cases: OnceCell<bool>,
    found: Findings,
}

/// Scans each atom of a section. Returns the findings that are not empty, each with its atom's index.
pub fn scan(around: &Surroundings, code: &Code, atoms: &Atoms, has_objects: bool) -> Result<Vec<(usize, Findings)>> {
    let reader = || TargetReader::new(around.preserved);
    let findings = atoms.par_iter().enumerate().map_init(reader, |targets, (index, atom)| {
        let found = scan_atom(around, code, atom, has_objects, targets.within(&atom.range));
        found.map(|found| (found != Findings::default()).then_some((index, found))).transpose()
    });
    in_order(findings.flatten_iter())
}

fn scan_atom(
    around: &Surroundings,
    code: &Code,
    atom: &Atom,
    has_objects: bool,
    relocations: &[InstructionTarget],
) -> Result<Findings> {
    let objects = around.preserved.filter(|_| has_objects && !atom.reasons.contains(Reason::LinkerCode));
    let relocations = if objects.is_some() { relocations } else { &[] };
    let found = Findings { reasons: atom.reasons, ..Findings::default() };
    let (graph, built, indirect) = (code.graph(&atom.range, &[]), Vec::new(), Vec::new());
    let mut scan = Scan {
        around,
        code,
        range: &atom.range,
        graph,
        objects,
        relocations,
        built,
        indirect,
        has_indirect_call: false,
        may_have_cases: OnceCell::new(),
        found,
    };
    scan.words(around.preserved.is_none() && has_objects)?;
    scan.page_offsets()?;
    scan.indirect_branches()?;
    let function = stored_distances::Function {
        range: &atom.range,
        built: &scan.built,
        has_indirect_branch: !scan.indirect.is_empty(),
        has_indirect_call: scan.has_indirect_call,
    };
    scan.found.spans.extend(function.spans(around.image, &around.text, around.unmarked)?);
    scan.found.unnamed.sort_unstable();
    Ok(scan.found)
}

impl Scan<'_> {
    fn hold(&mut self, reason: Reason) {
        self.found.reasons.extend(reason.into());
    }

    fn keep_as_data(&mut self, at: Addr) {
        self.found.ops.push((at, Op::Plain(self.code.word(at))));
        self.hold(Reason::DataInCode);
    }

    fn build(&mut self, at: Addr, target: Addr) {
        // Where the objects tell of every bound, the end of `__text` can only be the start of the data.
        let is_end = target == self.around.text.end && self.around.data.mobility != Mobility::Free;
        if self.around.text.contains(&target) || is_end {
            self.built.push((at, target));
        } else if self.around.data.is_between_runs(target) {
            self.found.between_runs.push(target);
        }
    }

    /// Scans the atom's words. `promised` says that a compiler is trusted to have written them, as there are no
    /// objects to show it.
    fn words(&mut self, promised: bool) -> Result<()> {
        let (code, range) = (self.code, self.range);
        let data = within(self.around.data_words, range, |&at| at);
        data.iter().for_each(|&at| self.keep_as_data(at));
        let is_code = |at: &Addr| data.is_empty() || data.binary_search(at).is_err();
        let leaves = |&at: &Addr| !range.contains(&at.offset(Flow::distance(code.word(at))));
        // Each kind of word has a loop of its own, in which little is mispredicted.
        for at in code.marked(range, |marks| marks.oddities).filter(is_code) {
            self.oddity(at, promised)?;
        }
        for at in code.marked(range, |marks| marks.conditionals).filter(leaves).filter(is_code) {
            self.relative(at, None)?;
        }
        let mut rest = self.relocations;
        for at in code.marked(range, |marks| marks.jumps | marks.addresses).filter(is_code) {
            rest = &rest[rest.iter().take_while(|relocation| relocation.place < at).count()..];
            self.relative(at, rest.first().filter(|relocation| relocation.place == at))?;
        }
        Ok(())
    }

    fn oddity(&mut self, at: Addr, promised: bool) -> Result<()> {
        let word = self.code.word(at);
        match Flow::of(word) {
            Flow::JumpTo(_) => self.indirect.push(at),
            Flow::CallTo(_) if promised && calls_relative_pointer(&self.graph, self.graph.pos(at)) => {
                bail!(Refused, "the call at {at} goes through a relative pointer, which only the objects tell of")
            }
            Flow::CallTo(_) => self.has_indirect_call = true,
            flow if flow == Flow::Unknown || is_unallocated(word) => self.hold(Reason::DataInCode),
            Flow::Trap if at == self.range.start && is_table_entry(word) => self.hold(Reason::DataInCode),
            Flow::Next if at > self.range.start && ends_type_check([self.code.word(at.offset(-4)), word]) => {
                if promised {
                    bail!(
                        Refused(NeedsObjects),
                        "the call after {at} checks a hash among the code; give --map or --relocs"
                    );
                }
                self.found.checks_prefix = true;
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn relative(&mut self, at: Addr, relocation: Option<&InstructionTarget>) -> Result<()> {
        let word = self.code.word(at);
        let Op::Relative { target, .. } = Op::decode(word, at) else { return Ok(()) };
        let inside = self.range.contains(&target) && !is_adrp(word);
        if !inside && relocation.is_none() && self.objects.is_some() {
            self.keep_as_data(at);
            // The word may also be an instruction that the assembler resolved, as for `ldr x0, =constant`.
            let origin = |at| self.objects.and_then(|objects| input_section(objects, at));
            if !is_adrp(word) && origin(at) == origin(target) {
                self.found.spans.push(at.min(target)..at.max(target));
            }
            return Ok(());
        }
        if is_adrp(word) {
            self.page(at, target, relocation)?;
        } else if !Flow::in_branch_group(word) {
            self.refuse_lost_provenance(at, target)?;
            self.build(at, target);
        } else if inside {
            if Flow::is_call(word) && target != self.range.start {
                self.hold(Reason::SeveralEntries);
            }
        } else if Flow::is_conditional(word) {
            self.hold(Reason::SeveralEntries);
            self.found.entered.push(target);
        } else if !self.around.text_atoms.is_start(target) && self.around.text.contains(&target) {
            self.found.entered.push(target);
        }
        Ok(())
    }

    /// No compiler or linker aims an `adr` into the middle of another function's code. An earlier release
    /// of `optimize` did, for a sum such as `names - 640`, and only the objects tell what that belongs to.
    fn refuse_lost_provenance(&self, at: Addr, target: Addr) -> Result<()> {
        let Surroundings { image, text, text_atoms, preserved, unmarked, .. } = self.around;
        let concerns_assembly =
            || unmarked.is_data(target) || unmarked.is_in_assembly(at) && text.end - target >= MAX_BIAS;
        if preserved.is_some() || Insn::is_literal(self.code.word(at)) || concerns_assembly() {
            return Ok(());
        }
        let (is_aligned, is_near_data) = (target.0.is_multiple_of(4), text.end - target < MAX_BIAS);
        let is_table = is_aligned && image.word_at(target).is_some_and(is_table_entry);
        let place = match text_atoms.index_at(target).map(|index| &text_atoms[index].range) {
            None if target < text.start && target != image.base() && is_near_data => "the header",
            Some(function) if function.start == target || is_table => return Ok(()),
            Some(function) if function != self.range => "another function",
            // A function takes the address of a label of its own to branch to it.
            Some(_) if is_near_data && (!is_aligned || self.indirect.is_empty() && target != at) => "its own function",
            _ => return Ok(()),
        };
        bail!(Refused, "the adr at {at} leads into {place}, so what it belongs to cannot be told")
    }

    /// Lifts a relocation whose addend leads out of what moves with its symbol. Returns false for any other
    /// relocation.
    fn lift_biased(&mut self, &InstructionTarget { place, target, .. }: &InstructionTarget) -> Result<bool> {
        let addend = self.objects.map_or(0, |objects| objects.addend_at(place));
        let anchor = target.offset(-addend);
        if addend == 0 || self.around.data.keeps_distance(anchor, target) {
            return Ok(false);
        }
        let Ok(addend) = i32::try_from(addend) else { bail!(Refused, "the addend at {place} is out of range") };
        self.found.ops.push((place, Op::Biased { word: self.code.word(place), anchor, addend }));
        self.hold(Reason::BiasedAddress);
        if self.around.text.contains(&anchor) {
            self.found.taken.push(anchor);
            self.found.held.push(anchor);
            self.found.spans.extend(self.around.text.contains(&target).then(|| anchor.min(target)..anchor.max(target)));
        }
        Ok(true)
    }

    fn page(&mut self, at: Addr, page: Addr, relocation: Option<&InstructionTarget>) -> Result<()> {
        let Surroundings { image, text, data, .. } = self.around;
        let relocation = relocation.filter(|relocation| relocation.target.page() == page);
        if relocation.map_or(Ok(false), |relocation| self.lift_biased(relocation))? {
            return Ok(());
        }
        let end = image.segments.last().map_or(text.end, |last| last.range().end);
        if page < image.base() || page > end {
            bail!(Refused, "the adrp at {at} gives a page outside the image");
        }
        if relocation.is_none()
            && data.between_runs.iter().any(|range| range.start < page + ADRP_PAGE && page < range.end)
        {
            let between: Vec<_> = self.sums(at, page)?.filter(|&sum| data.is_between_runs(sum)).collect();
            self.found.between_runs.extend(between);
        }
        // No compiler takes the address of a stub, so such a sum is the end of `__text`.
        let stubs_follow = || image.section_at(text.end).is_some_and(|next| !has_objects(next));
        if relocation.is_none() && page == text.end.page() && stubs_follow() {
            let end = self.sums(at, page)?.find(|&sum| sum == text.end);
            self.found.taken.extend(end);
        }
        let word = self.code.op(at).word();
        if data.moves_page_whole(page) {
            let anchor = data.first_data_on_page(page);
            self.found.ops.extend((anchor != page).then_some((at, Op::Relative { word, target: anchor })));
            self.found.between_runs.extend(data.is_between_runs(anchor).then_some(anchor));
            return Ok(());
        }
        let Some(relocation) = relocation else { return self.unrelocated_page(at) };
        self.found.ops.push((at, Op::Relative { word, target: data.survivor(relocation.target) }));
        if relocation.target < text.end {
            let users = pages::users(image, &self.graph, at)?.offsets;
            let is_relocated = |user| self.relocations.binary_search_by_key(&user, |other| other.place).is_ok();
            if let Some((user, _)) = users.iter().find(|(user, _)| !is_relocated(*user)) {
                bail!(Refused, "the instruction at {user} adds an offset with no relocation to a page of code");
            }
        }
        Ok(())
    }

    /// The addresses that are built, and not just loaded from, on the page that the `adrp` at `at` gives.
    fn sums(&self, at: Addr, page: Addr) -> Result<impl Iterator<Item = Addr>> {
        let users = pages::users(self.around.image, &self.graph, at)?.offsets.into_iter();
        let is_sum = |user: Addr| matches!(Insn::decode(self.code.word(user), user), Insn::Add { .. });
        Ok(users.filter(move |&(user, _)| is_sum(user)).map(move |(_, offset)| page.offset(offset)))
    }

    /// Whether a `br` may land inside the atom. That takes a label, from an `adr` or from data, or a table of words.
    fn may_have_cases(&self) -> bool {
        let gives_case = |word: u32| Insn::is_adr_or_adrp(word) && !is_adrp(word) || loads_table_word(word);
        let finds_cases = || self.code.words(self.range).iter().any(|&word| gives_case(u32::from_le_bytes(word)));
        !self.indirect.is_empty()
            && *self.may_have_cases.get_or_init(|| !self.found.reasons.is_empty() || finds_cases())
    }

    /// Lifts an `adrp` that no relocation explains.
    fn unrelocated_page(&mut self, at: Addr) -> Result<()> {
        let (data, text_end) = (self.around.data, self.around.text.end);
        let block = (data.mobility != Mobility::Free).then(|| (text_end, data.first_data_on_page(text_end)));
        let Surroundings { image, pads, text_atoms, .. } = *self.around;
        let function = pages::Function { image, graph: &self.graph, pads, may_have_cases: self.may_have_cases() };
        for (place, op) in function.tie(at, text_atoms, block)? {
            if let (Op::Relative { target, .. } | Op::Offset { target, .. }, true) = (op, place != at) {
                self.build(place, target);
            }
            self.found.ops.push((place, op));
        }
        Ok(())
    }

    fn page_offsets(&mut self) -> Result<()> {
        let Some(objects) = self.objects else { return self.reconcile_users() };
        for relocation in self.relocations.iter().filter(|relocation| relocation.field == InstructionField::PageOff12) {
            let (&InstructionTarget { place, target, .. }, data) = (relocation, self.around.data);
            let word = self.code.word(place);
            if page_offset_field(word).is_none() {
                bail!(Refused, "the instruction at {place} has a page offset in an unknown form");
            }
            self.found.unnamed.extend(unnamed_range(objects, target));
            if !self.lift_biased(relocation)? {
                self.found
                    .ops
                    .extend((!data.moves_page_whole(target)).then(|| (place, Op::offset(word, data.survivor(target)))));
                self.build(place, target);
            }
        }
        self.reconcile_users()
    }

    /// Refuses a user that several `adrp`s reach with different addresses. If they agree, but lift the user in
    /// different ways, an `adr` is sorted last and so wins, since it suits them all.
    fn reconcile_users(&mut self) -> Result<()> {
        self.built.sort_unstable();
        self.built.dedup();
        if let Some(pair) = self.built.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            bail!(Refused, "the instruction at {} adds its offset to more than one page of code", pair[0].0);
        }
        self.found.ops.sort_by_key(|&(at, op)| (at, op.as_adr().is_some()));
        Ok(())
    }

    fn indirect_branches(&mut self) -> Result<()> {
        let (mut dispatches, mut computed) = (Vec::new(), None);
        for &at in &self.indirect {
            let branch = self.graph.pos(at);
            let Some(sum) = sum_before(&self.graph, branch) else { continue };
            match Recogniser::new(&self.graph, None).dispatch(sum, branch) {
                Some(dispatch) => dispatches.push(dispatch),
                None => computed = Some(at),
            }
        }
        let in_dispatch = |at: Addr| dispatches.binary_search_by_key(&at, |dispatch| dispatch.start).is_ok();
        self.found.taken.extend(self.built.iter().filter(|(at, _)| !in_dispatch(*at)).map(|&(_, target)| target));
        let takes_own = self.found.taken.iter().any(|target| self.range.contains(target));
        if let Some(at) = computed {
            // Without a label in this function, the branch's table counts from elsewhere, and its entries would
            // change. A label's address may also come from a pointer, such as a GOT slot.
            let has_label = takes_own || self.found.reasons.contains(Reason::AddressTaken);
            if self.around.preserved.is_none() && !has_label {
                bail!(Refused, "the branch at {at} goes to a sum, and its table cannot be found");
            }
            self.hold(Reason::ComputedBranch);
        }
        if dispatches.len() < self.indirect.len() {
            self.tables_that_are_their_own_base()?;
        }
        if takes_own && !self.indirect.is_empty() {
            self.hold(Reason::AddressTaken);
        }
        if !dispatches.is_empty() && self.found.reasons.is_empty() {
            match self.jump_tables(&dispatches) {
                Some(tables) => self.found.tables = tables,
                None => self.hold(Reason::JumpTable),
            }
        }
        Ok(())
    }

    /// Older compilers count a table's entries from the table, so no address in the function is
    /// built, and the sum may reach its `br` through memory. The first entry gives such a table away.
    fn tables_that_are_their_own_base(&mut self) -> Result<()> {
        let (code, range, around) = (self.code, self.range, self.around);
        if !code.words(range).iter().fold(false, |any, &word| any | loads_table_word(u32::from_le_bytes(word))) {
            return Ok(());
        }
        let mut tables: Vec<_> = self.built.iter().map(|&(_, table)| table).collect();
        // With the objects, relocations tell of the entries in another section.
        for at in code.marked(range, |marks| marks.addresses).filter(|_| around.preserved.is_none()) {
            match Insn::decode(code.word(at), at) {
                Insn::Adrp { page, .. } => tables.extend(self.sums(at, page)?),
                Insn::Adr { target, .. } => tables.push(target),
                _ => {}
            }
        }
        for table in tables {
            let case = around.image.word_at(table).map(|entry| table.offset((entry as i32).into()));
            // The table of a function in assembly may lead into its neighbours.
            let is_near = |case: &Addr| {
                range.contains(case) || around.text.contains(case) && (*case - range.start).abs() < UnmarkedData::NEAR
            };
            let Some(case) = case.filter(|case| is_near(case) && case.0.is_multiple_of(4)) else { continue };
            if !around.text.contains(&table) {
                bail!(Refused, "the jump table at {table} counts from itself, and only the objects tell its entries");
            }
            self.hold(Reason::ComputedBranch);
            self.found.spans.push(table.min(case)..table.max(case));
        }
        Ok(())
    }

    fn jump_tables(&self, dispatches: &[Dispatch]) -> Option<Vec<JumpTable>> {
        let search = TableSearch {
            image: self.around.image,
            code: self.code,
            function: self.range,
            relocations: self.relocations,
            unnamed_data: &self.objects?.unnamed_data,
            pads: within(self.around.pads, self.range, |&pad| pad),
        };
        search.tables(dispatches)
    }
}

/// The start of the range of unnamed data that holds an address.
pub fn unnamed_range(preserved: &Preserved, at: Addr) -> Option<Addr> {
    let ranges = &preserved.unnamed_data;
    if !(ranges.first()?.start..ranges.last()?.end).contains(&at) {
        return None;
    }
    ranges[..ranges.partition_point(|range| range.start <= at)]
        .last()
        .filter(|range| at < range.end)
        .map(|range| range.start)
}
