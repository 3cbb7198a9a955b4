//! Writers of Mach-O tables, shared by `resolve` and `shrink`.
