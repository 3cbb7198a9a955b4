//! `--order-file` and `--address-map`.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;

use macho_opt::Addr;
use macho_opt::certificate::Certificate;
use object::{Object, ObjectSymbol, SymbolKind};
use tempfile::TempDir;

use crate::support::{Run, parse, read, run};

const PROGRAM: &str = "testdata/shrink/program";
const MAP: &str = "testdata/shrink/program.map";

/// The files of one run.
struct Files {
    _folder: TempDir,
    order: PathBuf,
    output: PathBuf,
    address_map: PathBuf,
}

impl Files {
    fn new(order_text: impl AsRef<[u8]>) -> Self {
        let folder = TempDir::new().unwrap();
        let [order, output, address_map] = ["launch.order", "out", "out.moves"].map(|name| folder.path().join(name));
        fs::write(&order, order_text).unwrap();
        Self { _folder: folder, order, output, address_map }
    }

    fn shrink(&self, flags: &[&dyn AsRef<OsStr>]) -> Run {
        let input: [&dyn AsRef<OsStr>; 5] = [&"shrink", &PROGRAM, &"--map", &MAP, &"--no-dsym"];
        let files: [&dyn AsRef<OsStr>; 6] =
            [&"--order-file", &self.order, &"--address-map", &self.address_map, &"-o", &self.output];
        run(&[&input[..], &files, flags].concat())
    }

    fn verify(&self, address_map: impl AsRef<[u8]>) -> Run {
        fs::write(&self.address_map, address_map).unwrap();
        run(&[&"verify", &PROGRAM, &self.output, &"--map", &MAP, &"--address-map", &self.address_map])
    }

    fn map_text(&self) -> String {
        fs::read_to_string(&self.address_map).unwrap()
    }

    fn wrote_nothing(&self) -> bool {
        !self.output.exists() && !self.address_map.exists()
    }
}

/// The address and name of each function, sorted by address.
fn functions(image: &[u8]) -> Vec<(Addr, String)> {
    let image = parse(image);
    let own = image.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    let mut found: Vec<_> = own.map(|symbol| (Addr(symbol.address()), symbol.name().unwrap().to_owned())).collect();
    found.retain(|(_, name)| name != "__mh_execute_header");
    found.sort();
    found
}

#[test]
fn named_functions_come_first_however_the_file_is_written() {
    let plain = Files::new("_main\n_different\n_choose\n");
    plain.shrink(&[]).expect(0);
    let output = fs::read(&plain.output).unwrap();
    let names: Vec<_> = functions(&output).into_iter().map(|(_, name)| name).collect();
    assert_eq!(names[..3], ["_main", "_different", "_choose"]);

    let spellings = [
        "\u{feff}_main\r\n\r\n_different\r\n_choose",
        "# launch\n  _main # first\n\t_different\n#_taken_a\n_choose\n",
        "arm64:_main\nx86_64:_choose\nprogram.o:_different\narm64:build/program.o:_choose\n",
        "other.o:_choose\n_main\n_different\n_main\n_choose\n_no_such_function\n",
    ];
    for text in spellings {
        let files = Files::new(text);
        let report = files.shrink(&[]).expect(0).stdout;
        assert!(fs::read(&files.output).unwrap() == output, "{text:?}");
        assert_eq!(report.contains("the image lacks: 1, such as _no_such_function"), text.contains("_no_such"));
    }
}

#[test]
fn another_format_is_refused_by_name() {
    let link_map = read("shrink/program.map");
    let cases: [(&[u8], _); 7] = [
        (b"\xff\xfe_\0m\0a\0i\0n\0", "UTF-16"),
        (&link_map, "link map"),
        (b"0000000100003f80 T _main\n", "nm"),
        (b"{\"order\": [\"_main\"]}", "JSON"),
        (b"<?xml version=\"1.0\"?>\n<plist/>", "XML"),
        (b".text.main\n", "ELF"),
        (b"_from_another_program\n", "none of the ordered functions"),
    ];
    for (text, format) in cases {
        let files = Files::new(text);
        let error = files.shrink(&[]).expect(2).stderr;
        assert!(error.contains(format) && error.contains("[ARCH:][OBJECT.o:]SYMBOL"), "{error}");
        assert!(files.wrote_nothing());
    }
}

#[test]
fn the_address_map_translates_each_symbol() {
    let files = Files::new("_main\n_choose\n");
    files.shrink(&[&"--outline", &"--no-fold"]).expect(0);
    let (certificate, new) =
        (Certificate::read(&files.address_map).unwrap(), functions(&fs::read(&files.output).unwrap()));
    let old = functions(&read("shrink/program"));
    assert!(old.len() > 5);
    for (address, name) in old {
        assert!(new.contains(&(certificate.translate(address).unwrap(), name)));
    }
}

#[test]
fn verify_and_diff_read_the_address_map() {
    let files = Files::new("_main\n_choose\n");
    files.shrink(&[&"--outline"]).expect(0);
    let text = files.map_text();
    files.verify(&text).expect(0);
    files.verify(format!("\u{feff}# from the build\r\n{}", text.replace('\n', "\r\n\r\n"))).expect(0);
    let diff = run(&[&"diff", &PROGRAM, &files.output, &"--map", &MAP, &"--address-map", &files.address_map]);
    let listing = diff.expect(1).stdout;
    assert!(listing.contains("Fold") && !listing.contains("wrong"), "{listing}");

    let unreadable = [
        (text[..text.len() / 2].rsplit_once('\n').unwrap().0.to_owned(), "truncated"),
        (text.replacen("map 1", "map 2", 1), "version 2"),
        (text.replacen("kept", "kapt", 1), "damaged"),
        (fs::read_to_string(MAP).unwrap(), "not an address map"),
    ];
    for (text, cause) in unreadable {
        let error = files.verify(text).expect(2).stderr;
        assert!(error.contains(cause) && error.contains("out.moves"), "{error}");
    }
}

#[test]
fn an_address_map_for_other_images_is_rejected() {
    let (files, other) = (Files::new("_main\n_choose\n"), Files::new("_choose\n_main\n"));
    files.shrink(&[]).expect(0);
    other.shrink(&[]).expect(0);
    let text = other.map_text();
    assert!(files.verify(&text).expect(1).stdout.contains("the address map is for other images"));
    let without_uuids: Vec<_> = text.lines().filter(|line| !line.starts_with("uuids")).collect();
    files.verify(without_uuids.join("\n")).expect(1);
}

#[test]
fn no_address_map_is_written_without_its_image() {
    let mut files = Files::new("_main\n");
    files.shrink(&[&"--dry-run"]).expect(0);
    assert!(files.wrote_nothing());
    for path in [files.output.clone(), files.output.with_file_name("no such folder/out.moves")] {
        files.address_map = path;
        files.shrink(&[]).expect(2);
        assert!(files.wrote_nothing());
    }
}
