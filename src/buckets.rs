//! An index that finds an address in a long ascending list with a few reads of memory.
//!
//! A binary search over a whole list misses the cache at most of its steps, and `shrink` makes millions of searches.

use crate::addr::Addr;

/// Cuts the addresses of a list into equal ranges, about one for each item, and knows where each range's items begin.
/// The default has no ranges, and searches the whole list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Buckets {
    start: Addr,
    /// Each bucket covers `2^shift` bytes.
    shift: u32,
    /// The number of items before each bucket, and then the number of all items.
    items_before: Vec<u32>,
}

impl Buckets {
    /// Indexes `items`, which ascend by `key`.
    pub fn new<T>(items: &[T], key: impl Fn(&T) -> Addr) -> Self {
        let Some((start, last)) = items.first().map(&key).zip(items.last().map(&key)) else { return Self::default() };
        let span = last.0.saturating_sub(start.0);
        let shift = (span / items.len() as u64).max(1).ilog2();
        let count = (span >> shift) as usize + 1;
        let mut items_before = vec![0; count + 1];
        for item in items {
            items_before[((key(item).0.saturating_sub(start.0) >> shift) as usize).min(count - 1) + 1] += 1;
        }
        (1..=count).for_each(|bucket| items_before[bucket] += items_before[bucket - 1]);
        Self { start, shift, items_before }
    }

    /// How many of `items` have a key of `at` or less. `items` and `key` must be those that were indexed.
    #[inline]
    pub fn count_up_to<T>(&self, items: &[T], at: Addr, key: impl Fn(&T) -> Addr) -> usize {
        let Some(last_bucket) = self.items_before.len().checked_sub(2) else {
            return items.partition_point(|item| key(item) <= at);
        };
        let bucket = ((at.0.saturating_sub(self.start.0) >> self.shift) as usize).min(last_bucket);
        let (first, end) = (self.items_before[bucket] as usize, self.items_before[bucket + 1] as usize);
        first + items[first..end].partition_point(|item| key(item) <= at)
    }

    /// The last of `items` whose key is `at` or less.
    #[inline]
    pub fn last_up_to<'a, T>(&self, items: &'a [T], at: Addr, key: impl Fn(&T) -> Addr) -> Option<&'a T> {
        items[..self.count_up_to(items, at, key)].last()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_search_of_the_whole_list() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..2000 {
            let (len, spread) = (random.usize(..40), u64::MAX >> (round % 64));
            let mut items: Vec<_> = (0..len).map(|_| Addr(random.u64(..=spread))).collect();
            items.sort();
            let buckets = Buckets::new(&items, |&item| item);
            let around = items.iter().flat_map(|item| [-1, 0, 1].map(|step| item.offset(step)));
            for at in around.chain([Addr(0), Addr(u64::MAX)]) {
                assert_eq!(buckets.count_up_to(&items, at, |&item| item), items.partition_point(|&item| item <= at));
            }
        }
    }
}
