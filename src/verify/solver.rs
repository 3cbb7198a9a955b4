//! Answers questions that depend on one another, on demand and without recursion.
//!
//! Every analysis in the verifier has one shape. A question, such as "is `x8` read after this point?", is
//! answered in part by looking at a few instructions. For the rest it *needs* the answers to other
//! questions.
//!
//! Loops and recursive functions make the needs circular. So answers start empty and only grow, and each
//! time one grows it is carried to the questions that need it. An answer can grow only a few times and is
//! kept for later questions, so the total work is linear in the code explored.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

/// An answer that starts as its default and grows.
pub trait Answer: Copy + Default + PartialEq {
    /// The answer that covers both `self` and `other`.
    fn join(self, other: Self) -> Self;
    /// Whether the answer cannot usefully grow any further, so that its remaining needs can be dropped.
    fn is_final(&self) -> bool;
}

/// Questions whose answers are needed, each with how its answer is to be carried back.
pub type Needs<A> = Vec<(<A as Analysis>::Question, <A as Analysis>::Dependency)>;

pub trait Analysis: Sized {
    type Question: Copy + Eq + Hash;
    /// How a needed answer bears on the question that needs it.
    type Dependency: Copy;
    type Answer: Answer;

    /// Returns the part of the answer that depends on no other question, and adds those questions to `needs`.
    fn open(&mut self, question: Self::Question, needs: &mut Needs<Self>) -> Self::Answer;

    /// Returns what a needed answer adds to the one that needs it. That may give rise to further `needs`.
    fn carry(&mut self, dependency: Self::Dependency, answer: Self::Answer, needs: &mut Needs<Self>) -> Self::Answer;
}

const END: u32 = u32::MAX;

struct Node<T> {
    answer: T,
    /// The head of the linked list, in `Solver::askers`, of the questions that need this answer.
    asker: u32,
}

#[derive(Clone, Copy)]
struct Asker<L> {
    node: u32,
    dependency: L,
    next: u32,
}

pub struct Solver<A: Analysis> {
    pub analysis: A,
    ids: HashMap<A::Question, u32>,
    nodes: Vec<Node<A::Answer>>,
    // The remaining fields are scratch space, and are empty between questions.
    askers: Vec<Asker<A::Dependency>>,
    needs: Needs<A>,
    pending: Vec<(u32, A::Question, A::Dependency)>,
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

    /// As [`Solver::ask`], but the answer is not cached. It suits a question that is cheap to open and
    /// unlikely to recur.
    #[inline]
    pub fn ask_once(&mut self, question: A::Question) -> A::Answer {
        let answer = self.analysis.open(question, &mut self.needs);
        if self.needs.is_empty() {
            return answer;
        }
        let root = self.add(answer);
        self.settle(root, root)
    }

    /// Answers every pending need, and returns the answer of `root`. The nodes before `settled` are already final.
    fn settle(&mut self, settled: u32, root: u32) -> A::Answer {
        while let Some((asker, question, dependency)) = self.pending.pop() {
            if self.nodes[asker as usize].answer.is_final() {
                continue;
            }
            let needed = self.node(question);
            if needed >= settled {
                let next = std::mem::replace(&mut self.nodes[needed as usize].asker, self.askers.len() as u32);
                self.askers.push(Asker { node: asker, dependency, next });
            }
            self.carry(needed, asker, dependency);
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
        self.pending.extend(self.needs.drain(..).map(|(question, dependency)| (asker, question, dependency)));
    }

    fn carry(&mut self, from: u32, to: u32, dependency: A::Dependency) {
        let old = self.nodes[to as usize].answer;
        if old.is_final() {
            return;
        }
        let new = old.join(self.analysis.carry(dependency, self.nodes[from as usize].answer, &mut self.needs));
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
                self.carry(node, asker.node, asker.dependency);
                index = asker.next;
            }
        }
    }
}
