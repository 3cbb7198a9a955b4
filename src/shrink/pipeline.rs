//! One attempt at shrinking one image: lift, run the passes, place, and lower.

use super::assemble::Parts;
use super::certify::certify;
use super::data::Freedom;
use super::delete::{self, Optimiser};
use super::holders::Holders;
use super::layout::Placer;
use super::order::{self, Order};
use super::program::Program;
use super::report::Stages;
use super::{Dropped, Options, Reason, Report, Shrunk, admit, fold, outline};
use crate::addr::Addr;
use crate::error::{ErrorKind, Result, bail};
use crate::optimize::resolve_exclusions;
use crate::preserve::Preserved;
use crate::read::{self, Image};
use crate::remap::Unwind;
use crate::sign::Fresh;

/// What is shrunk, and how.
#[derive(Clone, Copy)]
pub struct Pipeline<'a> {
    /// With its instructions as they were first linked, if `preserved` tells them.
    pub image: &'a Image<'a>,
    pub preserved: Option<&'a Preserved>,
    pub signature: Option<&'a Fresh>,
    pub options: &'a Options,
    /// Addresses in the functions whose rewrites the verifier could not prove.
    pub unconfirmed: &'a [Addr],
}

/// What an attempt gives up, so that its result fits.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Retreat {
    Nothing,
    /// No reference with a short reach gets longer.
    Distance,
    /// Nor is anything outlined.
    Outlining,
}

impl Pipeline<'_> {
    /// The new slice, not yet verified.
    pub fn run(self) -> Result<Shrunk> {
        let refusal = match self.attempt(Retreat::Nothing)? {
            Ok(shrunk) => return Ok(shrunk),
            Err(refusal) => refusal,
        };
        if let Ok(shrunk) = self.attempt(Retreat::Distance)? {
            return Ok(shrunk);
        }
        if self.options.outline
            && let Ok(mut shrunk) = self.attempt(Retreat::Outlining)?
        {
            shrunk.report.dropped.push(Dropped::new("outline", format!("with it, {refusal}")));
            return Ok(shrunk);
        }
        Err(refusal)
    }

    /// The inner error is a refusal to place or encode the result, which a retreat may cure.
    fn attempt(self, retreat: Retreat) -> Result<Result<Shrunk>> {
        let Self { image, preserved, options, .. } = self;
        let (holders, (unwind, functions)) =
            rayon::join(|| Holders::read(image, preserved), || (Unwind::read(image), read::Code::new(image)));
        let (mut holders, mut unwind, functions) = (holders?, unwind?, functions?);
        if let Some(lsdas) = image.section("__TEXT", "__gcc_except_tab").filter(|_| unwind.rewrites_lsdas()) {
            holders.forget_differences_in(lsdas.range());
        }
        let converted_fdes = if options.compact_unwind { unwind.compact_fdes() } else { 0 };
        let mut report = Report { converted_fdes, ..Report::default() };
        let freedom = if options.no_fold || options.no_fold_constants { Freedom::Move } else { Freedom::Fold };
        let (program, optimiser) = rayon::join(
            || Program::read(image, &holders, &mut unwind, preserved, freedom),
            || Optimiser::new(image, &functions, &holders.fixups, preserved),
        );
        let (mut program, optimiser) = (program?, optimiser?);
        for range in resolve_exclusions(&options.exclude, image, &functions)? {
            program.pieces.overlapping(&range).for_each(|piece| piece.hold(Reason::Excluded));
        }
        optimiser.protect(&mut program)?;

        if !options.no_fold {
            fold::fold(&mut program, &unwind);
        }
        let order = self.order(&program, retreat, &mut report)?;
        let plan = optimiser.plan(&program, (retreat == Retreat::Nothing).then_some(&order), self.unconfirmed);
        delete::apply(&mut program, &plan);
        let deleted = program.sizes();
        if options.outline && retreat < Retreat::Outlining {
            let hot = options.hot.find("hot functions", image, &program.pieces, preserved)?;
            outline::outline(&mut program, &unwind, image.base(), &hot.pieces);
            report.unknown_hot_names = hot.unknown_names;
        }
        let stages = Stages { outlined: program.sizes(), deleted };

        let (header_pad, close_to_data) = (options.header_pad, retreat > Retreat::Nothing);
        let placer = Placer { image, unwind: &unwind, order: &order, header_pad, close_to_data };
        match self.lower(&placer, program, &holders, &stages, report) {
            Err(error) if error.kind() != ErrorKind::Refused => Err(error),
            lowered => Ok(lowered),
        }
    }

    fn order(self, program: &Program, retreat: Retreat, report: &mut Report) -> Result<Order> {
        let mut order = Order::as_linked(program);
        if self.options.order.is_empty() {
            return Ok(order);
        }
        let bounds = self.preserved.and_then(|all| all.data.as_ref()).map_or(&[][..], |data| &data.bounds);
        let mut must_stay = order::at_edges(program, bounds);
        if retreat > Retreat::Nothing {
            order::mark_short_reach(program, &mut must_stay);
        }
        let named = self.options.order.find("ordered functions", self.image, &program.pieces, self.preserved)?;
        if let count @ 1.. = order.put_first(&named.pieces, &must_stay) {
            let cause =
                format!("{count} of its functions stay in place, as they would not reach or mark an edge elsewhere");
            report.dropped.push(Dropped::new("order-file", cause));
        }
        report.unknown_ordered_names = named.unknown_names;
        Ok(order)
    }

    fn lower(
        self,
        placer: &Placer,
        mut program: Program,
        holders: &Holders,
        stages: &Stages,
        mut report: Report,
    ) -> Result<Shrunk> {
        let image = self.image;
        let layout = placer.lay_out(&mut program)?;
        let [old, new] =
            [image.segments.last().map(|last| last.offset), layout.sections.segments.last().map(|last| last.offset)];
        if new > old && !program.outlined.ops().is_empty() {
            bail!(Refused, "the file would grow");
        }
        report.pages_saved = old.unwrap_or(0).saturating_sub(new.unwrap_or(0)) as u64 / admit::PAGE;
        let parts = Parts { image, program: &program, holders, layout: &layout, signature: self.signature };
        let describe =
            || (report.add_functions(image, &program, stages, &layout.map), certify(image, &program, &layout));
        let (bytes, (reported, certificate)) = rayon::join(|| parts.assemble(), describe);
        let (bytes, added_symbols) = (reported.and(bytes)?, parts.added_symbols());
        Ok(Shrunk { bytes, report, certificate, map: layout.map, added_symbols })
    }
}
