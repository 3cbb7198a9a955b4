//! Checks one arm64 slice in which no address has moved.

use goblin::mach::load_command::LC_CODE_SIGNATURE;

use super::bytes::{self, Allowance, Difference};
use super::code::{Code, Pos};
use super::geometry::InPlace;
use super::hashes;
use super::judge::{Wanted, judge};
use super::program::Program;
use super::report::{Fault, Note, SliceReport};
use crate::error::Result;
use crate::patched::Patched;
use crate::read::Image;
use crate::read::runtime::Fixups;
use crate::read::signature::Signature;

/// A signature starts at a multiple of this, so signing an unsigned image may add zeros before it.
const SIGNATURE_ALIGNMENT: usize = 16;

pub fn check_images(before: &Image<'_>, after: &Image<'_>) -> Result<SliceReport> {
    let original = Signature::read(before)?;
    let signature = match Signature::read(after) {
        Ok(None) if original.is_some() => return Ok(SliceReport::failed("the code signature is gone")),
        Ok(signature) => signature,
        Err(error) => return Ok(SliceReport::failed(error)),
    };
    let ([old, old_signature, old_tail], [new, new_signature, new_tail]) =
        (split(before.data, original.as_ref()), split(after.data, signature.as_ref()));
    let mut allowance = Allowance::new(before)?;
    let mut length = old.len();
    if old_signature.len() != new_signature.len() {
        allowance.allow_resizing(before, after);
        length = if original.is_none() { length.next_multiple_of(SIGNATURE_ALIGNMENT) } else { length };
    }
    let differences = bytes::compare(old, new);
    let in_commands = differences.iter().take_while(|difference| difference.offset < bytes::commands_end(before));
    if new.len() != length || in_commands.into_iter().any(|word| allowance.note_for(word.offset).is_none()) {
        return Ok(SliceReport::failed("the headers or sizes differ, so these are not two versions of one link"));
    }
    let fixups = if differences.is_empty() { Fixups::default() } else { Fixups::parse(before)? };
    let (report, fault) = rayon::join(
        || check_differences(before, &fixups, &differences, &allowance, Wanted::Everything),
        || hashes::check(&Patched::new(after.data), signature.as_ref()?, original.as_ref(), false),
    );
    let mut report = report?;
    report.faults.extend(fault);
    if old_tail != new_tail || new[old.len()..].iter().any(|&byte| byte != 0) {
        report.faults.push(Fault { offset: None, message: "the bytes around the code signature differ".into() });
    }
    if old_signature != new_signature {
        report.note(Note::NewSignature);
    }
    Ok(report)
}

pub fn check_patched(
    before: &Image<'_>,
    fixups: &Fixups<'_>,
    after: &Patched<'_>,
    wanted: Wanted,
) -> Result<SliceReport> {
    let original = Signature::read(before)?;
    let space = original.as_ref().map_or(before.data.len()..before.data.len(), |old| old.space.clone());
    let differences = bytes::compare_patched(after, space.start);
    let check_signature = || {
        let mut buffer = Vec::new();
        before.command(LC_CODE_SIGNATURE)?;
        match Signature::parse(after.read(space.clone(), &mut buffer), space.start) {
            Ok(signature) => hashes::check(after, &signature, original.as_ref(), true),
            Err(error) => Some(Fault { offset: Some(space.start), message: format!("the code signature: {error}") }),
        }
    };
    let allowance = Allowance::new(before)?;
    let (report, fault) =
        rayon::join(|| check_differences(before, fixups, &differences, &allowance, wanted), check_signature);
    let mut report = report?;
    report.faults.extend(fault);
    if after.patches_in(space.end..before.data.len()).any(|(offset, bytes)| offset + bytes.len() > space.end) {
        report.faults.push(Fault { offset: Some(space.end), message: "bytes after the code signature differ".into() });
    }
    if after.touches(&space) {
        report.note(Note::NewSignature);
    }
    Ok(report)
}

/// The bytes before the signature, in it and after it.
fn split<'a>(data: &'a [u8], signature: Option<&Signature<'_>>) -> [&'a [u8]; 3] {
    let space = signature.map_or(data.len()..data.len(), |signature| signature.space.clone());
    [&data[..space.start], &data[space.clone()], &data[space.end..]]
}

/// Judges the instructions of `image` against those of `restored`, the same image as first linked.
pub fn check_restored(image: &Image<'_>, restored: &[u8]) -> Result<SliceReport> {
    let differences = bytes::compare(image.data, restored);
    let wanted = Wanted::Failures { strict: false };
    check_differences(image, &Fixups::parse(image)?, &differences, &Allowance::new(image)?, wanted)
}

fn check_differences(
    image: &Image<'_>,
    fixups: &Fixups<'_>,
    differences: &[Difference],
    allowance: &Allowance<'_>,
    wanted: Wanted,
) -> Result<SliceReport> {
    let mut report = SliceReport::default();
    if differences.is_empty() {
        return Ok(report);
    }
    let mut code = Code::new(image)?;
    let (mut changes, mut forbidden) = (Vec::with_capacity(differences.len()), Vec::new());
    for &Difference { offset, word } in differences {
        if let Some(pos) = Pos::try_from(offset / 4).ok().filter(|&pos| code.in_section(pos)) {
            changes.push((pos, word));
        } else if let Some(note) = allowance.note_for(offset) {
            report.note(note);
        } else {
            forbidden.push(offset);
        }
    }
    report.faults = bytes::faults(image, &forbidden);
    if !changes.is_empty() {
        let changes = code.change(changes)?;
        report.regions = judge(&Program::new(image, fixups, &code, &InPlace::new(image))?, &changes, wanted);
    }
    Ok(report)
}
