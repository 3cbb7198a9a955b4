//! Tests of optimize.
