//! Shrinks one image and writes the result to a new file.
//!
//! ```text
//! cargo run --example shrink -- testdata/shrink/program testdata/shrink/program.map smaller
//! ```

use std::error::Error;
use std::{env, fs};

use macho_opt::preserve::Source;
use macho_opt::shrink::{Options, shrink};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [input, link_map, output] = arguments.as_slice() else {
        return Err("usage: shrink IMAGE LINK_MAP OUTPUT".into());
    };

    // The link map names the object files, whose relocations say what each reference points at.
    let options = Options { source: Some(Source::Map(link_map.into())), ..Options::default() };
    let image = fs::read(input)?;
    let shrunk = shrink(&image, &options)?;

    // The new bytes are already verified and signed.
    fs::write(output, &shrunk.bytes)?;
    fs::set_permissions(output, fs::metadata(input)?.permissions())?;
    println!("{} -> {} bytes, {} functions folded", image.len(), shrunk.bytes.len(), shrunk.report.folded);
    Ok(())
}
