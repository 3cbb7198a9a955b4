//! The outlined bodies, laid out so that those which end alike share their ends.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use crate::arm64::opcode::B;
use crate::arm64::{may_change_frame, pc_relative};
use crate::shrink::model::op::Op;

/// One instruction of a body.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Op(Op),
    /// A conditional branch, forward by this many steps.
    Skip {
        word: u32,
        steps: usize,
    },
}

impl Step {
    fn size(self) -> u64 {
        if let Self::Op(op) = self { op.size() } else { 4 }
    }
}

pub struct Body {
    pub steps: Vec<Step>,
    pub encoding: u32,
}

/// The outlined code, which comes first in the new `__text` but for the functions of an order file.
///
/// Offsets count from the start of the area.
#[derive(Default)]
pub struct Area {
    ops: Vec<Op>,
    size: u64,
    entries: Vec<u64>,
    /// The offsets that are listed as function starts.
    pub starts: Vec<u64>,
    /// The runs of bodies that share a compact unwind encoding.
    pub frames: Vec<(Range<u64>, u32)>,
}

/// A body that takes room of its own.
struct Placed {
    start: u64,
    changes_frame: bool,
    /// Whether the body ends in a branch into the middle of another.
    joins_another: bool,
}

/// The starts of the functions that adjacent `bodies` make, ascending. Each start costs a byte, so most bodies share one.
///
/// A debugger reads a function from its start to find the frame, so a body that changes the frame stands alone. So does
/// one that would end a function in a way that compilers do not, since `--image-only` would take all of it for assembly.
fn function_starts(bodies: &[Placed]) -> impl Iterator<Item = u64> {
    let (mut starts, mut ends_function) = (Vec::new(), true);
    for (index, body) in bodies.iter().enumerate().rev() {
        let follows_change = index.checked_sub(1).is_none_or(|before| bodies[before].changes_frame);
        ends_function = follows_change || body.changes_frame || ends_function && body.joins_another;
        starts.extend(ends_function.then_some(body.start));
    }
    starts.into_iter().rev()
}

/// Numbers each distinct ending of a body, and knows the offset of each ending that has been placed.
struct Endings {
    numbers: HashMap<(Step, Option<u32>), u32>,
    places: Vec<Option<u64>>,
}

impl Endings {
    /// The number of the ending that starts at each step.
    fn of(&mut self, steps: &[Step]) -> Vec<usize> {
        let (mut numbers, mut next) = (vec![0; steps.len()], None);
        for (number, &step) in numbers.iter_mut().zip(steps).rev() {
            let found = *self.numbers.entry((step, next)).or_insert(self.places.len() as u32);
            self.places.resize(self.numbers.len(), None);
            (*number, next) = (found as usize, Some(found));
        }
        numbers
    }
}

impl Area {
    /// Lays out the bodies. A body takes no room if it is the end of an earlier one with the same encoding.
    pub fn new(bodies: &[Body]) -> Self {
        let mut area = Self { entries: vec![0; bodies.len()], ..Self::default() };
        let mut order: Vec<_> = (0..bodies.len()).collect();
        order.sort_by_key(|&index| bodies[index].encoding);
        for group in order.chunk_by(|&one, &other| bodies[one].encoding == bodies[other].encoding) {
            let numbers = HashMap::with_capacity(group.iter().map(|&index| bodies[index].steps.len()).sum());
            let (start, mut endings) = (area.size, Endings { numbers, places: Vec::new() });
            let mut placed = Vec::new();
            for &index in group {
                area.entries[index] = area.place(&bodies[index].steps, &mut endings, &mut placed);
            }
            area.starts.extend(function_starts(&placed));
            area.frames.push((start..area.size, bodies[group[0]].encoding));
        }
        area
    }

    /// Adds a body's steps up to the first ending that has been placed already, and returns the body's offset.
    /// If the body takes any room, it is added to `placed`.
    fn place(&mut self, steps: &[Step], endings: &mut Endings, placed: &mut Vec<Placed>) -> u64 {
        let (numbers, start) = (endings.of(steps), self.size);
        if let Some(whole) = endings.places[numbers[0]] {
            return whole;
        }
        let (first_op, mut reaches, mut joins_another) = (self.ops.len(), 0, false);
        for (index, &step) in steps.iter().enumerate() {
            // A conditional branch cannot reach far, so the steps that it skips are never shared.
            let shared = endings.places[numbers[index]].filter(|_| reaches <= index && index + 1 < steps.len());
            if let Some(place) = shared {
                self.push(branch(B, place as i64 - self.size as i64));
                joins_another = true;
                break;
            }
            endings.places[numbers[index]].get_or_insert(self.size);
            match step {
                Step::Op(op) => self.push(op),
                Step::Skip { word, steps: count } => {
                    reaches = reaches.max(index + count);
                    self.push(branch(word, steps[index..][..count].iter().map(|step| step.size() as i64).sum()));
                }
            }
        }
        let changes_frame =
            self.ops[first_op..].iter().any(|op| matches!(*op, Op::Plain(word) if may_change_frame(word)));
        placed.push(Placed { start, changes_frame, joins_another });
        start
    }

    fn push(&mut self, op: Op) {
        self.size += op.size();
        self.ops.push(op);
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn entry(&self, body: u32) -> u64 {
        self.entries[body as usize]
    }

    pub fn body_count(&self) -> usize {
        self.entries.len()
    }
}

fn branch(word: u32, distance: i64) -> Op {
    let encoded = pc_relative(word).and_then(|field| field.encode(word.into(), distance).ok());
    Op::Plain(encoded.expect("a body is short, and the area is smaller than __text") as u32)
}
