//! The fixtures, parts and commands of each target.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use macho_opt::preserve::Source;

use crate::case::{Case, Part};
use crate::commands::{self, on};
use crate::parts;

const IMAGES: [&str; 10] = [
    "sample/lld-nohints",
    "sample/chained-ld64",
    "sample/library.dylib",
    "sample/hazards/shrink-jump-table-byte",
    "sample/hazards/text-data-marked",
    "rewrites/rewrites",
    "shrink/program",
    "tables/compact",
    "tables/fdes",
    "tables/methods",
];
const MAPPED: [&str; 5] = ["sample/lld", "sample/ld64", "preserve/lld", "preserve/ld64", "shrink/program"];
const SAMPLE: [&str; 6] = [
    "sample/obj/main.o",
    "sample/obj/words.o",
    "sample/obj/report.o",
    "sample/obj/libchecksum.a",
    "sample/sdk/libSystem.tbd",
    "sample/sdk/libc++.tbd",
];

pub fn cases(target: &str) -> Vec<Case> {
    match target {
        "image" => image(),
        "fixups" => in_images(&IMAGES, parts::fixups),
        "hints" => objects(),
        "map" => maps(),
        "sidecar" => sidecars(),
        "address-map" => address_maps(),
        "symbol-list" => symbol_lists(),
        "response" => response_files(),
        "snapshot" => snapshots(),
        "size" => sizes(),
        "size-snapshot" => size_snapshots(),
        "signature" => signatures(),
        "unwind" => in_images(&["sample/ld64", "shrink/program", "tables/compact", "tables/fdes"], parts::unwind),
        "factor" => linked(&["resolve-elf/call.block"], parts::whole, false),
        "elf" => elf(),
        "tbd" => libraries(),
        "dsym" => dsym(),
        "zip" => wheel(),
        "control" => control(),
        _ => panic!("there is no target {target}"),
    }
}

/// A reader with a planted fault, to show that the fuzzer can find one.
fn control() -> Vec<Case> {
    let adds_unchecked = |_: &Path, file: &[u8]| {
        let word = |at: usize| u32::from_le_bytes(*file[at..].first_chunk().unwrap());
        word(16) + word(20) > 0
    };
    Case::all("sample/lld", parts::image, &[Arc::new(adds_unchecked)])
}

fn read(path: &str) -> Vec<u8> {
    fs::read(path).expect(path)
}

fn map_of(image: &str) -> Option<Source> {
    let map = format!("{image}.map");
    fs::exists(&map).unwrap().then(|| Source::Map(map.into()))
}

fn image() -> Vec<Case> {
    let mut cases = in_images(&IMAGES, parts::image);
    cases.extend(in_images(&["sample/fat", "shrink/program", "tables/fdes"], parts::content));
    cases.extend(in_images(&["sample/hazards/shrink-jump-table-word"], parts::whole));
    for image in MAPPED {
        cases.extend(Case::all(image, parts::image, &[commands::shrink(map_of(image))]));
    }
    cases
}

/// Damages each image, and what `optimize` and `shrink` make of it.
fn in_images(images: &[&'static str], parts: fn(&[u8]) -> Vec<Part>) -> Vec<Case> {
    let mut cases = Vec::new();
    for &image in images {
        let before = read(image);
        cases.extend(Case::all(image, parts, &[commands::optimize(None), commands::shrink(None), commands::audit()]));
        let optimized = macho_opt::optimize::optimize(&before, &commands::optimize_options(None));
        let shrunk = macho_opt::shrink::shrink(&before, &commands::shrink_options(None));
        let results =
            [("optimized", optimized.map(|new| new.result.to_vec())), ("shrunk", shrunk.map(|new| new.bytes))];
        for (name, after) in results.into_iter().filter_map(|(name, after)| Some((name, after.ok()?))) {
            let path = format!("{image}-{name}");
            fs::write(&path, &after).unwrap();
            cases.extend(Case::all(image, parts, &[commands::verify_before(after)]));
            cases.extend(Case::all(&path, parts, &[commands::verify_after(before.clone()), commands::diff(image)]));
        }
    }
    cases
}

fn signatures() -> Vec<Case> {
    in_images(&["sample/lld-nohints", "sample/ld64-nohints", "sample/ios", "shrink/program"], parts::signature)
}

/// Damages each input of one link.
fn linked(inputs: &[&str], parts: fn(&[u8]) -> Vec<Part>, dylib: bool) -> Vec<Case> {
    let commands = [commands::list(inputs), commands::link(inputs, dylib)];
    inputs
        .iter()
        .filter(|input| !input.ends_with(".tbd"))
        .flat_map(|input| Case::all(input, parts, &commands))
        .collect()
}

fn objects() -> Vec<Case> {
    let mut cases = linked(&SAMPLE, parts::object, false);
    for name in ["kinds-arm64-lld", "kinds-x86_64-ld64", "frames-arm64", "frames-x86_64", "first"] {
        let object = format!("resolve-macho/{name}.o");
        let libraries = ["resolve-macho/libSystem.tbd", "resolve-macho/libc++.tbd"];
        cases.extend(linked(&[&[object.as_str()], &libraries[..]].concat(), parts::object, true));
    }
    let links = [
        ("sample/lld", &SAMPLE[..4]),
        ("sample/ld64", &SAMPLE[..4]),
        ("preserve/ld64", &["preserve/obj/main.o", "preserve/obj/relative.o", "preserve/obj/libparts.a"]),
        ("rewrites/rewrites", &["rewrites/rewrites.o"]),
        ("shrink/program", &["shrink/assembly.o"]),
    ];
    for (image, objects) in links {
        let commands = [on(image, commands::optimize(map_of(image))), commands::compare(objects, image)];
        cases.extend(objects.iter().flat_map(|object| Case::all(object, parts::object, &commands)));
    }
    cases
}

fn maps() -> Vec<Case> {
    let mut cases = Case::all("sample/ld64.map", parts::whole, &[commands::compare(&SAMPLE, "sample/ld64")]);
    for image in MAPPED {
        let map = format!("{image}.map");
        let commands = [commands::preserve(map.clone()), commands::shrink(map_of(image))];
        cases.extend(Case::all(&map, parts::whole, &commands.map(|command| on(image, command))));
    }
    cases
}

/// `preserve` writes version 2. Version 1 is a fixture.
fn sidecars() -> Vec<Case> {
    let old = "shrink/program.v1.relocs";
    let shrink = on("shrink/program", commands::shrink(Some(Source::Sidecar(old.into()))));
    let mut cases = Case::all(old, parts::whole, &[shrink]);
    for image in MAPPED {
        let (sidecar, optimized) = (format!("{image}.sidecar"), format!("{image}-optimized"));
        macho_opt::preserve::preserve(image.as_ref(), format!("{image}.map").as_ref(), sidecar.as_ref()).unwrap();
        let source = || Some(Source::Sidecar(sidecar.clone().into()));
        let before = read(image);
        let after = macho_opt::optimize::optimize(&before, &commands::optimize_options(source())).unwrap();
        fs::write(&optimized, after.result.to_vec()).unwrap();
        let commands = [
            on(image, commands::optimize(source())),
            on(image, commands::shrink(source())),
            on(&optimized, commands::optimize(source())),
        ];
        cases.extend(Case::all(&sidecar, parts::whole, &commands));
    }
    cases
}

fn address_maps() -> Vec<Case> {
    let mut cases = Vec::new();
    for image in MAPPED {
        let (before, path) = (read(image), format!("{image}.moves"));
        let shrunk = macho_opt::shrink::shrink(&before, &commands::shrink_options(map_of(image))).unwrap();
        fs::write(&path, shrunk.certificate.to_string()).unwrap();
        let verify = |source| commands::verify_by_address_map(before.clone(), shrunk.bytes.clone(), source);
        cases.extend(Case::all(&path, parts::whole, &[map_of(image), None].map(verify)));
    }
    cases
}

fn symbol_lists() -> Vec<Case> {
    let (image, path) = ("shrink/program", "launch.order");
    fs::write(path, "# At launch\r\n_main\narm64:main.o:_choose\nx86_64:_different\nlib.a(b.o):taken_b\n").unwrap();
    Case::all(path, parts::whole, &[map_of(image), None].map(|source| commands::shrink_by_list(read(image), source)))
}

fn response_files() -> Vec<Case> {
    let path = "link.rsp";
    fs::write("more.rsp", "-arch arm64 -Wl,-map,a.map\n").unwrap();
    let words =
        "-o \"a b\" c\\ d.o 'e.o'\r\n@more.rsp -Wl,--macho-opt-shrink,@more.rsp -Xlinker --macho-opt-linker=ld\n";
    fs::write(path, words).unwrap();
    Case::all(path, parts::whole, &[commands::parse_link()])
}

fn snapshots() -> Vec<Case> {
    let path = "audit/version-1/snapshot";
    Case::all(path, parts::whole, &[commands::check_snapshot(path)])
}

fn sizes() -> Vec<Case> {
    let images = IMAGES.into_iter().chain(["sample/stripped"]);
    let thin = images.flat_map(|image| Case::all(image, parts::image, &[commands::size()]));
    thin.chain(Case::all("sample/fat", parts::content, &[commands::size()])).collect()
}

fn size_snapshots() -> Vec<Case> {
    Case::all("audit/version-1/sizes", parts::whole, &[commands::check_size_snapshot("sample/library.dylib")])
}

fn elf() -> Vec<Case> {
    let mut cases = linked(&["resolve-elf/kinds.o", "resolve-elf/library.so"], parts::whole, false);
    cases.extend(linked(&["resolve-elf/library.o"], parts::whole, true));
    cases.extend(linked(&["resolve-elf/old.o"], parts::whole, false));
    let compare = [commands::compare(&["resolve-elf/kinds.o", "resolve-elf/library.so"], "resolve-elf/kinds")];
    for file in ["resolve-elf/kinds.o", "resolve-elf/kinds", "resolve-elf/kinds.map"] {
        cases.extend(Case::all(file, parts::whole, &compare));
    }
    cases
}

fn libraries() -> Vec<Case> {
    let mut cases = Case::all(SAMPLE[4], parts::whole, &[commands::link(&SAMPLE, false)]);
    let inputs = [SAMPLE[0], "sample/library.dylib", SAMPLE[4]];
    cases.extend(Case::all(inputs[1], parts::content, &[commands::link(&inputs, false)]));
    cases
}

fn dsym() -> Vec<Case> {
    let folder = "program.dSYM/Contents/Resources/DWARF";
    let path = format!("{folder}/program");
    fs::create_dir_all(folder).unwrap();
    let of_image = |image| {
        fs::copy(format!("{image}.dwarf"), &path).unwrap();
        Case::all(&path, parts::dwarf, &[on(image, commands::shrink_with_dsym())])
    };
    ["shrink/program", "tables/compact", "tables/fdes"].into_iter().flat_map(of_image).collect()
}

fn wheel() -> Vec<Case> {
    let path = "sample.whl";
    let mut wheel = zip::ZipWriter::new(fs::File::create(path).unwrap());
    let members = [("a/tool", read("sample/lld-nohints")), ("a-1.dist-info/RECORD", b"a/tool,,\n".to_vec())];
    for (name, contents) in members {
        wheel.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        wheel.write_all(&contents).unwrap();
    }
    wheel.finish().unwrap();
    Case::all(path, parts::whole, &[commands::optimize_archive()])
}
