use super::dispatch::{Recogniser, sum_before};
use super::*;
use crate::arm64::{Entries, Reg};

const START: Addr = Addr(0x1000);
const SWITCH: [u32; 8] = [
    0xb400_00c0, // cbz  x0, 2f
    0x1000_008a, // adr  x10, 1f
    0x3860_692b, // ldrb w11, [x9, x0]
    0x8b0b_094a, // add  x10, x10, x11, lsl #2
    0xd61f_0140, // br   x10
    0xaa08_03e0, // 1: mov x0, x8
    0x9100_0501, // 2: add x1, x8, #1
    0xd65f_03c0, // ret
];

fn with_graph<T>(words: [u32; 8], look: impl FnOnce(&mut Graph) -> T) -> T {
    look(&mut Graph::new(&words.map(u32::to_le_bytes), 0..words.len(), START))
}

#[test]
fn the_cases_of_a_table_become_edges_once_each() {
    with_graph(SWITCH, |graph| {
        assert!(!graph.is_join(5) && graph.predecessors(5).next().is_none());
        graph.add_cases(START + 16, &[START + 20, START + 24, START + 20]);
        assert_eq!(graph.predecessors(5).collect::<Vec<_>>(), [4]);
        assert_eq!(graph.predecessors(6).collect::<Vec<_>>(), [4, 0, 5]);
    });
}

#[test]
fn a_walk_forwards_takes_branches_and_ends_with_its_fuel() {
    let mut words = SWITCH;
    (words[0], words[1]) = (0x9000_0008, 0xb400_00a0); // adrp x8, .; cbz x0, 2f
    let readers = |mut fuel| {
        let mut found = Vec::new();
        let visit = |pos, effects: crate::arm64::Effects| {
            found.extend(effects.reads.contains(Reg(8)).then_some(pos));
            Step::<()>::Continue
        };
        with_graph(words, |graph| graph.walk_forward(0, Reg(8), &mut fuel, visit)).ok().map(|_| found)
    };
    assert_eq!(readers(100), Some(vec![6]));
    assert_eq!(readers(3), None);
}

#[test]
fn only_a_table_read_in_the_exact_form_is_a_dispatch() {
    let recognise = |words| {
        with_graph(words, |graph| {
            let (recogniser, sum) = (Recogniser::new(graph, None), sum_before(graph, 4).unwrap());
            (recogniser.table_read(sum).map(|read| read.load), recogniser.dispatch(sum, 4))
        })
    };
    let dispatch = recognise(SWITCH).1.unwrap();
    assert_eq!((dispatch.base, dispatch.entries, dispatch.table), (START + 20, Entries::Bytes, Reg(9)));
    let mut reordered = SWITCH;
    reordered.swap(1, 2);
    assert_eq!(recognise(reordered), (Some(1), None));
    let mut unscaled = SWITCH;
    unscaled[3] = 0x8b0b_014a; // add x10, x10, x11
    assert_eq!(recognise(unscaled), (Some(2), None));
}
