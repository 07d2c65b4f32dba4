//! NVIDIA's run-time compiler.

use std::ffi::{CStr, CString, c_char};

use cudarc::nvrtc::{result::NvrtcError, sys};

/// Proof that the library is there. cudarc panics on any call without it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nvrtc {
    pub major: u32,
    pub minor: u32,
}

struct Program(sys::nvrtcProgram);

impl Nvrtc {
    pub fn find() -> Option<Self> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: loading NVRTC runs only its own initialisers, and it writes two live integers.
        let found = unsafe {
            sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok()
        };
        found.then_some(Self { major: major as u32, minor: minor as u32 })
    }

    /// The machine code, or the compiler's complaint. `headers` are names with their text.
    pub fn compile(
        self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> Result<Vec<u8>, String> {
        let source = CStrings::new([source]);
        let names = CStrings::new(headers.iter().map(|header| header.0));
        let texts = CStrings::new(headers.iter().map(|header| header.1));
        let options = CStrings::new(options.iter().map(String::as_str));
        let describe = |error: NvrtcError| error.to_string();
        let mut program = Program(std::ptr::null_mut());
        // SAFETY: every list holds as many live strings as is claimed, and each output buffer has
        // the size that NVRTC asked for.
        unsafe {
            let (name, count) = (c"kernel.cu".as_ptr(), headers.len() as i32);
            let (texts, names) = (texts.pointers.as_ptr(), names.pointers.as_ptr());
            sys::nvrtcCreateProgram(&mut program.0, source.pointers[0], name, count, texts, names)
                .result()
                .map_err(describe)?;
            let (mut size, count) = (0, options.pointers.len() as i32);
            if let Err(error) =
                sys::nvrtcCompileProgram(program.0, count, options.pointers.as_ptr()).result()
            {
                let log = cudarc::nvrtc::result::get_program_log(program.0).map_err(describe)?;
                return Err(format!("{error}\n{}", CStr::from_ptr(log.as_ptr()).to_string_lossy()));
            }
            sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(describe)?;
            let mut cubin = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(describe)?;
            Ok(cubin)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is null, which NVRTC refuses, or ours and not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Self {
        let owners: Vec<CString> = strings
            .into_iter()
            .map(|text| CString::new(text).expect("kernel text has no NUL"))
            .collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }
}
