//! Lets NVRTC, which compiles some of libtorch's kernels at run time, find its built-in functions.
//!
//! It opens them by name, and in the 2.11 wheel neither it nor libtorch records their folder.
//! Python loads them ahead of it. So does this, before `main`, since any call to tch may need them.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::backend::libtorch_folder;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = load_builtins;

extern "C" fn load_builtins() {
    let Some(libtorch) = libtorch_folder() else { return };
    let packages = listing(&libtorch.with_file_name("nvidia"));
    for library in packages.flat_map(|package| listing(&package.join("lib"))) {
        let name = library.file_name().unwrap_or_default().as_bytes();
        if name.starts_with(b"libnvrtc-builtins.so.")
            && let Ok(path) = CString::new(library.as_os_str().as_bytes())
        {
            // SAFETY: the path is a C string, and names a library of the wheel that is in use.
            unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) };
        }
    }
}

/// What is in `folder`. A libtorch that is no wheel has no such folder, and needs none.
fn listing(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}
