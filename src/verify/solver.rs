//! Answers questions that depend on one another, on demand and without recursion.
//!
//! Every analysis here has one shape. A question, such as "is `x8` read after this point?", is
//! answered in part by looking at a few instructions, and for the rest *needs* the answers to other
//! questions. Loops and recursive functions make the needs circular, so answers start empty and
//! only grow, and each growth is carried to whoever needs it. An answer can grow only a few times
//! and is kept for later questions, so all the work together is linear in the code explored.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

/// An answer that starts as its default and grows.
pub trait Answer: Copy + Default + PartialEq {
    /// What holds if either may.
    fn join(self, other: Self) -> Self;
    /// Whether nothing more could matter, so that its remaining needs can be dropped.
    fn is_final(&self) -> bool;
}

/// Questions whose answers are needed, each with how its answer is to be carried back.
pub type Needs<A> = Vec<(<A as Analysis>::Question, <A as Analysis>::Link)>;

pub trait Analysis: Sized {
    type Question: Copy + Eq + Hash;
    type Link: Copy;
    type Answer: Answer;

    /// The part of the answer that needs no other.
    fn open(&mut self, question: Self::Question, needs: &mut Needs<Self>) -> Self::Answer;

    /// What a needed answer adds to the one that needs it, which may have further needs as a result.
    fn carry(&mut self, link: Self::Link, answer: Self::Answer, needs: &mut Needs<Self>) -> Self::Answer;
}

const END: u32 = u32::MAX;

struct Node<T> {
    answer: T,
    /// The head of its chain in `Solver::askers`.
    asker: u32,
}

#[derive(Clone, Copy)]
struct Asker<L> {
    node: u32,
    link: L,
    next: u32,
}

pub struct Solver<A: Analysis> {
    pub analysis: A,
    ids: HashMap<A::Question, u32>,
    nodes: Vec<Node<A::Answer>>,
    // The rest is empty between questions.
    askers: Vec<Asker<A::Link>>,
    needs: Needs<A>,
    pending: Vec<(u32, A::Question, A::Link)>,
    grown: Vec<u32>,
}

impl<A: Analysis> Solver<A> {
    pub fn new(analysis: A) -> Self {
        let (ids, nodes, askers, needs, pending, grown) = Default::default();
        Self { analysis, ids, nodes, askers, needs, pending, grown }
    }

    pub fn ask(&mut self, question: A::Question) -> A::Answer {
        let settled = self.nodes.len() as u32;
        let root = self.node(question);
        self.settle(settled, root)
    }

    /// For a question that is cheap to open and unlikely to recur: its own answer is not kept.
    #[inline]
    pub fn ask_once(&mut self, question: A::Question) -> A::Answer {
        let answer = self.analysis.open(question, &mut self.needs);
        if self.needs.is_empty() {
            return answer;
        }
        let root = self.add(answer);
        self.settle(root, root)
    }

    /// Meets every pending need. The nodes before `settled` have their last answers already.
    fn settle(&mut self, settled: u32, root: u32) -> A::Answer {
        while let Some((asker, question, link)) = self.pending.pop() {
            if self.nodes[asker as usize].answer.is_final() {
                continue;
            }
            let needed = self.node(question);
            if needed >= settled {
                let next = std::mem::replace(&mut self.nodes[needed as usize].asker, self.askers.len() as u32);
                self.askers.push(Asker { node: asker, link, next });
            }
            self.carry(needed, asker, link);
            self.spread();
        }
        self.askers.clear();
        self.nodes[root as usize].answer
    }

    fn node(&mut self, question: A::Question) -> u32 {
        match self.ids.entry(question) {
            Entry::Occupied(known) => return *known.get(),
            Entry::Vacant(new) => new.insert(self.nodes.len() as u32),
        };
        let answer = self.analysis.open(question, &mut self.needs);
        self.add(answer)
    }

    fn add(&mut self, answer: A::Answer) -> u32 {
        let id = self.nodes.len() as u32;
        self.nodes.push(Node { answer, asker: END });
        self.queue_needs(id);
        id
    }

    fn queue_needs(&mut self, asker: u32) {
        self.pending.extend(self.needs.drain(..).map(|(question, link)| (asker, question, link)));
    }

    fn carry(&mut self, from: u32, to: u32, link: A::Link) {
        let old = self.nodes[to as usize].answer;
        if old.is_final() {
            return;
        }
        let new = old.join(self.analysis.carry(link, self.nodes[from as usize].answer, &mut self.needs));
        self.queue_needs(to);
        if new != old {
            self.nodes[to as usize].answer = new;
            self.grown.push(to);
        }
    }

    fn spread(&mut self) {
        while let Some(node) = self.grown.pop() {
            let mut index = self.nodes[node as usize].asker;
            while let Some(&asker) = self.askers.get(index as usize) {
                self.carry(node, asker.node, asker.link);
                index = asker.next;
            }
        }
    }
}
