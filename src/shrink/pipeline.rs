//! One attempt at shrinking one image: lift, run the passes, place, and lower.

use super::preset::Passes;
use super::report::Stages;
use super::{Dropped, Options, Preset, Reason, Report, Shrunk, deflated_size};
use crate::addr::Addr;
use crate::arm64::PAGE;
use crate::error::{ErrorKind, Result, bail};
use crate::optimize::resolve_exclusions;
use crate::preserve::Preserved;
use crate::read::{self, Image, Symbols};
use crate::remap::Unwind;
use crate::shrink::lower::assemble::Parts;
use crate::shrink::lower::certify::certify;
use crate::shrink::model::data::Freedom;
use crate::shrink::model::fields::Fields;
use crate::shrink::model::module::Module;
use crate::shrink::model::order::{self, Order};
use crate::shrink::passes::delete::{self, Optimiser};
use crate::shrink::passes::outline::Outlining;
use crate::shrink::passes::{fold, neighbours, outline};
use crate::shrink::place::layout::Placer;
use crate::sign::Fresh;
use crate::timing::timed;

/// What is shrunk, and how.
#[derive(Clone, Copy)]
pub struct Pipeline<'a> {
    /// The input, with the instructions that `preserved` lists as rewritten restored to their first form.
    pub image: &'a Image<'a>,
    pub preserved: Option<&'a Preserved>,
    pub signature: Option<&'a Fresh>,
    pub options: &'a Options,
    pub passes: Passes,
    /// Addresses in the functions whose rewrites the verifier could not prove.
    pub unconfirmed: &'a [Addr],
}

/// What an attempt gives up so that its result fits. Each step also gives up all that the earlier ones do.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Retreat {
    Nothing,
    /// No reference with a short reach gets longer.
    Distance,
    /// Nothing is outlined.
    Outlining,
    /// No function is reordered, as reordering can make the unwind tables longer.
    Order,
}

impl Pipeline<'_> {
    /// The new slice, not yet verified.
    pub fn run(self) -> Result<Shrunk> {
        let plain = Passes::of(Preset::Plain, self.options);
        if self.options.preset != Preset::Download || self.passes == plain {
            return self.fit();
        }
        // The passes only estimate what a compressor will do, so both results are deflated and compared.
        let measure = |passes| -> Result<_> {
            let shrunk = Self { passes, ..self }.fit()?;
            Ok((timed("deflate", || Download::of(&shrunk.bytes))?, shrunk))
        };
        match rayon::join(|| measure(self.passes), || measure(plain)) {
            (Ok((size, _)), Ok((plain_size, mut plain)))
                if plain_size.mapped < size.mapped || plain_size.whole < size.whole =>
            {
                let dropped = Dropped::new("for download", "the plain result deflates to less");
                plain.report.dropped.push(Dropped { was_needless: true, ..dropped });
                Ok(plain)
            }
            (Err(refusal), Ok((_, mut plain))) if refusal.kind() == ErrorKind::Refused => {
                plain.report.dropped.push(Dropped::new("for download", format!("with it, {refusal}")));
                Ok(plain)
            }
            (chosen, _) => chosen.map(|(_, shrunk)| shrunk),
        }
    }

    /// Retreats step by step until an attempt fits. If none does, returns the refusal of the first.
    fn fit(self) -> Result<Shrunk> {
        let refusal = match self.attempt(Retreat::Nothing)? {
            Ok(shrunk) => return Ok(shrunk),
            Err(refusal) => refusal,
        };
        if let Ok(shrunk) = self.attempt(Retreat::Distance)? {
            return Ok(shrunk);
        }
        let (outlines, has_order) = (self.passes.outlining != Outlining::None, !self.options.order.is_empty());
        let dropped =
            |pass, was_asked_for: bool| was_asked_for.then(|| Dropped::new(pass, format!("with it, {refusal}")));
        let outline = || dropped("outline", outlines && self.passes.outlining != Outlining::Cold);
        if outlines && let Ok(mut shrunk) = self.attempt(Retreat::Outlining)? {
            shrunk.report.dropped.extend(outline());
            return Ok(shrunk);
        }
        if (has_order || self.passes.compress_order)
            && let Ok(mut shrunk) = self.attempt(Retreat::Order)?
        {
            let orders = [dropped("order-file", has_order), dropped("compress-order", self.passes.compress_order)];
            shrunk.report.dropped.extend(outline().into_iter().chain(orders.into_iter().flatten()));
            return Ok(shrunk);
        }
        Err(refusal)
    }

    /// The inner error is a refusal to place or encode the result, which a retreat may cure.
    fn attempt(self, retreat: Retreat) -> Result<Result<Shrunk>> {
        let Self { image, preserved, options, passes, .. } = self;
        let functions = read::Code::new(image)?;
        let (fields, unwind) =
            timed("read tables", || rayon::join(|| Fields::read(image, &functions, preserved), || Unwind::read(image)));
        let (mut fields, mut unwind) = (fields?, unwind?);
        if let Some(lsdas) = image.section("__TEXT", "__gcc_except_tab").filter(|_| unwind.rewrites_lsdas()) {
            fields.forget_differences_in(lsdas.range());
        }
        let converted_fdes = if passes.compact_unwind { timed("compact unwind", || unwind.compact_fdes()) } else { 0 };
        let mut report = Report { preset: options.preset, converted_fdes, ..Report::default() };
        let freedom = if passes.fold_constants { Freedom::Fold } else { Freedom::Move };
        let (module, optimiser) = rayon::join(
            || timed("lift", || Module::read(image, &fields, &mut unwind, preserved, freedom)),
            || timed("facts", || Optimiser::new(image, &functions, &fields.fixups, preserved)),
        );
        let (mut module, optimiser) = (module?, optimiser?);
        for range in resolve_exclusions(&options.exclude, image, &functions)? {
            module.atoms.overlapping(&range).for_each(|atom| atom.hold(Reason::Excluded));
        }
        optimiser.protect(&mut module)?;
        if preserved.is_none() {
            optimiser.refuse_constants_that_would_change(&module, &unwind, &fields.unmarked_data)?;
            if optimiser.adds_across_runs(&module.data) {
                module.data.keep_every_distance();
            }
        }

        if passes.fold {
            let symbols = Symbols::parse(image)?;
            timed("fold", || fold::fold(&mut module, &unwind, &symbols));
        }
        let order = timed("order", || self.order(&module, retreat, &mut report))?;
        if passes.delete {
            let plan = timed("delete", || {
                optimiser.plan(&module, (retreat == Retreat::Nothing).then_some(&order), self.unconfirmed)
            });
            delete::apply(&mut module, &plan);
        }
        let deleted = module.sizes();
        if passes.outlining != Outlining::None && retreat < Retreat::Outlining {
            let hot = options.hot.find("hot functions", image, &module.atoms, preserved)?;
            let atoms = order.chains.iter().cloned().flatten().collect();
            timed("outline", || {
                outline::outline(&mut module, &unwind, image.base(), passes.outlining, atoms, &hot.atoms)
            });
            report.unknown_hot_names = hot.unknown_names;
        }
        let stages = Stages { outlined: module.sizes(), deleted };

        let (header_pad, close_to_data) = (options.header_pad, retreat > Retreat::Nothing);
        let placer =
            Placer { image, unwind: &unwind, order: &order, header_pad, close_to_data, may_join: passes.delete };
        match self.lower(&placer, module, &fields, &stages, report) {
            Err(error) if error.kind() != ErrorKind::Refused => Err(error),
            lowered => Ok(lowered),
        }
    }

    fn order(self, module: &Module, retreat: Retreat, report: &mut Report) -> Result<Order> {
        let mut order = Order::as_linked(module);
        if self.options.order.is_empty() && !self.passes.compress_order || retreat == Retreat::Order {
            return Ok(order);
        }
        let mut must_stay = order::at_edges(module);
        if retreat > Retreat::Nothing {
            order::mark_short_reach(module, &mut must_stay);
        }
        let named = self.options.order.find("ordered functions", self.image, &module.atoms, self.preserved)?;
        if let count @ 1.. = order.put_first(&named.atoms, &must_stay) {
            let cause =
                format!("{count} of its functions stay in place, as they would not reach or mark an edge elsewhere");
            report.dropped.push(Dropped::new("order-file", cause));
        }
        report.unknown_ordered_names = named.unknown_names;
        if self.passes.compress_order {
            order::mark_short_reach(module, &mut must_stay);
            neighbours::order_for_compression(module, &mut order, &must_stay);
        }
        report.reordered = !order.chains.is_sorted_by_key(|chain| chain.start);
        Ok(order)
    }

    fn lower(
        self,
        placer: &Placer,
        mut module: Module,
        fields: &Fields,
        stages: &Stages,
        mut report: Report,
    ) -> Result<Shrunk> {
        let image = self.image;
        let layout = timed("place", || placer.lay_out(&mut module))?;
        let [old, new] =
            [image.segments.last().map(|last| last.offset), layout.sections.segments.last().map(|last| last.offset)];
        if new > old && !module.outlined.ops().is_empty() {
            bail!(Refused, "the file would grow");
        }
        report.pages_saved = old.unwrap_or(0).saturating_sub(new.unwrap_or(0)) as u64 / PAGE;
        let parts = Parts { image, module: &module, fields, layout: &layout, signature: self.signature };
        let describe = || (report.add_functions(image, &module, stages, &layout.map), certify(image, &module, &layout));
        let (bytes, (reported, certificate)) = timed("lower", || rayon::join(|| parts.assemble(), describe));
        let (bytes, added_symbols) = (reported.and(bytes)?, parts.added_symbols());
        Ok(Shrunk { bytes, report, certificate, map: layout.map, added_symbols })
    }
}

/// The deflated size of an image.
struct Download {
    /// The size without `__LINKEDIT`, most of which may yet be stripped.
    mapped: u64,
    whole: u64,
}

impl Download {
    fn of(data: &[u8]) -> Result<Self> {
        let (segments, linkedit) = data.split_at(Image::parse(data)?.segments.last().map_or(0, |last| last.offset));
        let mapped = deflated_size(segments);
        Ok(Self { mapped, whole: mapped + deflated_size(linkedit) })
    }
}
