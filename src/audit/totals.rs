//! The sums over a listing's entries.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::listing::{Listing, Verdict};
use crate::facts::Protected;
use crate::shrink::Change;
use crate::text::JSON_VERSION;

/// Everything in a listing except its functions and entries.
#[derive(Serialize)]
pub struct Totals<'a> {
    version: u32,
    pub title: &'a str,
    pub same_code: Option<bool>,
    pub code: Change,
    pub total: Count,
    pub verdicts: BTreeMap<Verdict, usize>,
    pub kinds: Vec<KindRow<'a>>,
    pub reasons: Vec<ReasonRow<'a>>,
    pub protected: &'a [Protected],
    pub unexplained: &'a [String],
    pub notes: &'a [String],
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Count {
    pub entries: usize,
    pub rewritten: usize,
    pub changed_words: usize,
    pub removed: i64,
}

#[derive(Serialize)]
pub struct KindRow<'a> {
    pub kind: &'a str,
    #[serde(flatten)]
    pub count: Count,
}

#[derive(Serialize)]
pub struct ReasonRow<'a> {
    pub verdict: Verdict,
    pub reason: &'a str,
    pub explanation: Option<&'a str>,
    pub count: usize,
}

impl Count {
    fn add(&mut self, other: Self) {
        self.entries += other.entries;
        self.rewritten += other.rewritten;
        self.changed_words += other.changed_words;
        self.removed += other.removed;
    }
}

impl Listing<'_> {
    pub(super) fn totals(&self) -> Totals<'_> {
        let mut by_class = vec![Count::default(); self.classes.len()];
        for entry in &self.entries {
            let rewritten = self.classes[entry.class as usize].verdict.is_rewrite().into();
            let changed_words = self.words_of(entry).iter().filter(|word| word.before != word.after).count();
            by_class[entry.class as usize].add(Count {
                entries: 1,
                rewritten,
                changed_words,
                removed: entry.removed.into(),
            });
        }
        let (mut total, mut verdicts) = (Count::default(), BTreeMap::new());
        let (mut kinds, mut reasons) = (BTreeMap::<_, Count>::new(), BTreeMap::new());
        for (class, count) in self.classes.iter().zip(by_class).filter(|(_, count)| count.entries > 0) {
            total.add(count);
            kinds.entry(&*class.kind).or_default().add(count);
            *verdicts.entry(class.verdict).or_default() += count.entries;
            if let Some(reason) = class.reason.as_deref() {
                *reasons.entry((class.verdict, reason, class.explanation)).or_default() += count.entries;
            }
        }
        let mut kinds: Vec<_> = kinds.into_iter().map(|(kind, count)| KindRow { kind, count }).collect();
        let reason_row = |((verdict, reason, explanation), count)| ReasonRow { verdict, reason, explanation, count };
        let mut reasons: Vec<_> = reasons.into_iter().map(reason_row).collect();
        kinds.sort_by_key(|row| Reverse(row.count.removed));
        reasons.sort_by_key(|row| (row.verdict, Reverse(row.count)));
        let Self { title, protected, unexplained, notes, .. } = self;
        let (same_code, code) = (self.same_code, self.code);
        Totals {
            version: JSON_VERSION,
            title,
            same_code,
            code,
            total,
            verdicts,
            kinds,
            reasons,
            protected,
            unexplained,
            notes,
        }
    }
}
