use super::*;

/// `group | scope | generic`.
fn read(symbol: &str) -> String {
    let Lineage { group, scope, generic } = Lineage::of(symbol.as_bytes());
    [group, scope, generic].map(|part| part.unwrap_or_else(|| "-".into())).join(" | ")
}

const EXAMPLES: [(&str, &str); 28] = [
    ("_main", "- | - | -"),
    ("__ZN2rg8haystack8Haystack4path17h41e62fd8e9b22069E", "rg | haystack | rg::haystack::Haystack::path"),
    (
        "__ZN4core3ptr49drop_in_place$LT$ignore..gitignore..Gitignore$GT$17h3ea756869901c8e3E.llvm.510872451",
        "ignore | gitignore | core::ptr::drop_in_place",
    ),
    (
        "__ZN70_$LT$alloc..vec..Vec$LT$T$C$A$GT$$u20$as$u20$core..ops..drop..Drop$GT$4drop17h0123456789abcdefE",
        "alloc | vec | <alloc::vec::Vec as core::ops::drop::Drop>::drop",
    ),
    ("__RINvNtCs1234_4core3mem4swaplECs5678_5hexyl", "core | mem | core::mem::swap"),
    ("__Z3addii", "- | - | -"),
    ("__Z3maxIiET_S0_S0_", "- | - | max"),
    ("__ZN6duckdb6Binder4BindEv", "duckdb | Binder | -"),
    ("__ZN3hll17hllSparseRegHistoEPh", "hll | - | -"),
    ("__ZN6duckdb12_GLOBAL__N_1L4helpEv", "duckdb | - | -"),
    ("__ZNKSt3__16vectorIiNS_9allocatorIiEEE4sizeB8ne180100Ev", "std | vector | std::vector::size"),
    ("__ZN2ns3BoxILi12ELNS_4KindE3EA4_cED2Ev", "ns | Box | ns::Box::(destructor)"),
    ("__ZN2ns3runIZNS_4mainEvEUliE0_EEvT_", "ns | - | ns::run"),
    ("__ZN2ns3BoxIXadL_Z1fvEEE3getEv", "ns | Box | -"),
    ("__ZTVN2ns3BoxIiEE", "ns | Box | ns::Box::vtable"),
    ("__ZThn8_N2ns4Base3runEv", "ns | Base | -"),
    ("__ZGVZN2ns3getEvE5cache", "ns | - | -"),
    ("_$s4Shop4CartV5totalSivg", "Shop | Cart | -"),
    ("_$s11SwiftSyntax016ClosureParameterB0VACs17CustomReflectableAAWL", "SwiftSyntax | ClosureParameterSyntax | -"),
    ("_$s11SwiftSyntax016TupleTypeElementB0V0A6ParserE4nameSSvg", "SwiftParser | TupleTypeElementSyntax | -"),
    ("_$s4Shop4Cart33_02D286390DD3A18DA395E273FB84822FLLVMa", "Shop | Cart | -"),
    ("_$sSh10isDisjoint4withSbShyxG_tFSS_Tg5", "Swift | Set | Swift.Set.isDisjoint"),
    ("_$sSlsE5first7ElementQzSgvgSS_Tgq5", "Swift | Collection | Swift.Collection.first"),
    ("__IVARS__TtC4Shop4Cart", "Shop | Cart | -"),
    ("-[Cart(Tax) total:]", "Cart | Tax | -"),
    ("___13-[Cart empty]_block_invoke_2", "Cart | - | -"),
    ("_OBJC_IVAR_$_Cart._items", "Cart | - | -"),
    ("__OBJC_$_INSTANCE_METHODS_Cart", "Cart | - | -"),
];

#[test]
fn each_language_gives_its_group_scope_and_generic() {
    for (symbol, expected) in EXAMPLES {
        assert_eq!(read(symbol), expected, "{symbol}");
    }
}

#[test]
fn a_damaged_name_gives_a_short_answer_or_none() {
    let mut random = fastrand::Rng::with_seed(16);
    let deep = format!("__ZN1a{}", "I".repeat(100_000));
    assert_eq!(read(&deep), "a | - | -");
    for (symbol, _) in EXAMPLES.iter().cycle().take(20_000) {
        let mut letters: Vec<_> = symbol.chars().collect();
        let at = random.usize(..letters.len());
        letters[at] = random.choice(['0', '9', 'E', 'I', 'L', 'S', 'a', '_', 'é']).unwrap();
        letters.truncate(random.usize(at..letters.len() * 2));
        let damaged = String::from_iter(letters);
        assert!(read(&damaged).len() < 4 * damaged.len() + 64, "{damaged}");
    }
}
