//! The least that maturin takes for a Python extension, with enough of `std` to have pages to lose.

use pyo3_ffi::{PyObject, PyUnicode_FromStringAndSize};

#[unsafe(no_mangle)]
extern "C" fn PyInit_extension() -> *mut PyObject {
    let text = format!("{:?} {}", std::env::vars().collect::<Vec<_>>(), std::backtrace::Backtrace::capture());
    // SAFETY: the text outlives the call, which copies it.
    unsafe { PyUnicode_FromStringAndSize(text.as_ptr().cast(), text.len() as isize) }
}
