//! NVRTC can compile, which some of libtorch's kernels need at their first use. That takes no card.
#![cfg(target_os = "linux")]

use std::ffi::{c_char, c_int, c_void};
use std::{mem::transmute, ptr};

use crate::support::skip_this;

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;

#[test]
fn nvrtc_finds_its_built_in_functions() {
    // The real CUDA library brings NVRTC into the process, and the simulated one does not.
    // SAFETY: the names are C strings.
    let [create, compile] = [c"nvrtcCreateProgram", c"nvrtcCompileProgram"]
        .map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    if create.is_null() {
        return skip_this("NVRTC is not loaded");
    }
    let (source, mut program) =
        (c"__global__ void f(float *x) { *x = expf(*x); }", ptr::null_mut());
    // SAFETY: those are the functions' signatures in `nvrtc.h`, and both lists are empty.
    let outcomes = unsafe {
        let create = transmute::<*mut c_void, Create>(create);
        let created =
            create(&mut program, source.as_ptr(), ptr::null(), 0, ptr::null(), ptr::null());
        (created, transmute::<*mut c_void, Compile>(compile)(program, 0, ptr::null()))
    };
    assert_eq!(outcomes, (0, 0));
}
