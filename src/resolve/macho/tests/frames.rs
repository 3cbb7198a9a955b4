//! `__eh_frame` and data in code, after atoms have moved.

use super::super::frames::dwarf_mode;
use super::*;
use crate::read::runtime::{EhFrame, Fixups, UnwindInfo, encoding};
use crate::read::{data_in_code, function_starts};
use crate::resolve::Arch;

#[test]
fn an_fde_follows_its_function_when_the_one_before_is_dropped() {
    for (arch, code_size) in [(Arch::Arm64, 8), (Arch::X86_64, 2)] {
        let inputs = [fixture(&format!("frames-{}.o", arch.name())), fixture("libSystem.tbd")];
        let bytes = link(&inputs, &Options { dead_strip: true, ..Options::default() });
        let image = Image::parse(&bytes).unwrap();
        let (main, frames) = (address(&image, "_main"), EhFrame::parse(&image).unwrap());
        let [fde] = &frames.fdes[..] else { panic!("{:?}", frames.fdes) };
        assert_eq!((&fde.function, fde.lsda), (&(main..main + code_size + 4), Some(address(&image, "_handlers"))));
        let fixups = Fixups::parse(&image).unwrap();
        assert_eq!(fixups.binds_at(frames.personality(fde).unwrap())[0].import.name, b"_imported_function");
        let compact = UnwindInfo::parse(&image).unwrap().entry_at(main).unwrap().encoding;
        assert_eq!(compact & !encoding::HAS_LSDA, dwarf_mode(arch) | fde.offset as u32);
        assert_eq!(function_starts(&image).unwrap(), [main]);
        assert_eq!(data_in_code(&image).unwrap()[0].range, main + code_size..main + code_size + 4);
    }
}
