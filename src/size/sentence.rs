//! A message that keeps our words apart from the names in it, so that each format can quote the names.

use std::fmt::{self, Display};

use serde::{Serialize, Serializer};

#[derive(Clone, Debug, Default)]
pub struct Sentence(pub Vec<Span>);

#[derive(Clone, Debug)]
pub enum Span {
    Words(String),
    /// A name, a path, a command or an error: anything that an input or a user had a hand in.
    Quoted(String),
}

impl Sentence {
    pub fn new(words: impl Into<String>) -> Self {
        Self::default().words(words)
    }

    pub fn words(mut self, words: impl Into<String>) -> Self {
        self.0.push(Span::Words(words.into()));
        self
    }

    pub fn quote(mut self, text: impl Into<String>) -> Self {
        self.0.push(Span::Quoted(text.into()));
        self
    }
}

impl Display for Sentence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(Span::Words(text) | Span::Quoted(text))| f.write_str(text))
    }
}

impl Serialize for Sentence {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
