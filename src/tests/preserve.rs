//! Tests of preserve.
