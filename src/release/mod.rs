//! Release pipelines: wrapping a link, and optimising folders, bundles and archives.
