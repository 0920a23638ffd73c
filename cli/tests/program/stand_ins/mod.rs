//! Stand-ins for NVIDIA's driver and libraries, built with the C compiler that Rust links with.
//!
//! Each has the functions of gpulanes' own table for that library. Those that its C file does not define
//! do nothing and succeed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Outcome, program, run};

const DRIVER_TABLE: &str = include_str!("../../../../device/src/cuda/driver/api.rs");
const NVRTC_TABLE: &str = include_str!("../../../../device/src/cuda/nvrtc.rs");
const CUBLAS_TABLE: &str = include_str!("../../../../device/src/cuda/cublas.rs");
const CUDNN_TABLE: &str = include_str!("../../../../device/src/cuda/cudnn/mod.rs");
const CUDNN_PARTS: [&str; 7] =
    ["graph", "ops", "cnn", "adv", "engines_precompiled", "engines_runtime_compiled", "heuristic"];

/// Functions that only return a status, each with that status.
pub type Failures<'a> = &'a [(&'a str, u32)];

/// The names in `table` that are `prefix` and then a capital letter.
fn functions<'a>(table: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let names = table.split("fn ").skip(1).filter_map(|rest| rest.split('(').next());
    names.filter(move |name| {
        name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(char::is_uppercase))
    })
}

/// Compiles `code` to `library`. Each of `names` that it lacks succeeds, and `failures` replace its own.
fn build<'a>(
    library: &Path,
    code: &str,
    names: impl Iterator<Item = &'a str>,
    failures: Failures<'_>,
) {
    let mut source = String::new();
    source.extend(failures.iter().map(|(name, _)| format!("#define {name} replaced_{name}\n")));
    source += code;
    let undefined = names.filter(|name| !code.contains(&format!("{name}(")));
    source.extend(undefined.map(|name| format!("int {name}(void) {{ return 0; }}\n")));
    for (name, status) in failures {
        source += &format!("#undef {name}\nint {name}(void) {{ return {status}; }}\n");
    }
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    let file = library.with_extension("c");
    fs::write(&file, source).unwrap();
    let soname = format!("-Wl,-soname,{}", library.file_name().unwrap().display());
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", &soname, "-o"]).args([library, &file]);
    assert!(compiler.status().unwrap().success());
}

/// A driver and its one GPU.
#[derive(Clone, Copy)]
pub struct Driver<'a> {
    /// As 1000 × major + 10 × minor.
    pub version: u32,
    pub capability: (u32, u32),
    pub virtual_memory: bool,
    pub failures: Failures<'a>,
}

impl Driver<'_> {
    /// An A100 with the oldest driver that works.
    pub const USUAL: Self =
        Self { version: 12_030, capability: (8, 0), virtual_memory: true, failures: &[] };

    /// Whatever its version, it has no function newer than CUDA 12.3, since gpulanes may need none.
    pub fn install(self, folder: &Path) {
        let Self { version, capability: (major, minor), virtual_memory, failures } = self;
        let code = format!(
            "#define VERSION {version}\n#define MAJOR {major}\n#define MINOR {minor}\n\
             #define VIRTUAL_MEMORY {}\n{}",
            u8::from(virtual_memory),
            include_str!("cuda.c")
        );
        let too_new = if version < 12_030 { "since(12, 3)" } else { "since(12, 4)" };
        let table = DRIVER_TABLE.split_once(too_new).unwrap().0;
        build(&folder.join("libcuda.so.1"), &code, functions(table, "cu"), failures);
    }
}

/// Installs the toolkit's stub of the driver, whose every function fails, as the file `name`.
pub fn install_stub(folder: &Path, name: &str) {
    const STUB_LIBRARY: u32 = 34;
    let failures = Vec::from_iter(functions(DRIVER_TABLE, "cu").map(|name| (name, STUB_LIBRARY)));
    build(&folder.join("libcuda.so.1"), "", [].into_iter(), &failures);
    fs::rename(folder.join("libcuda.so.1"), folder.join(name)).unwrap();
}

/// `architectures` is a list such as `75, 80`.
pub fn install_nvrtc(folder: &Path, (major, minor): (u32, u32), architectures: &str) {
    let code = format!(
        "#define MAJOR {major}\n#define MINOR {minor}\n#define ARCHITECTURES {architectures}\n{}",
        include_str!("nvrtc.c")
    );
    build(
        &folder.join(format!("libnvrtc.so.{major}")),
        &code,
        functions(NVRTC_TABLE, "nvrtc"),
        &[],
    );
    let builtins = folder.join(format!("libnvrtc-builtins.so.{major}.{minor}"));
    build(&builtins, "int builtins;", [].into_iter(), &[]);
}

pub fn install_cublas(folder: &Path, major: u32) {
    let code = format!("#define MAJOR {major}\n{}", include_str!("cublas.c"));
    let library = folder.join(format!("libcublas.so.{major}"));
    build(&library, &code, functions(CUBLAS_TABLE, "cublas"), &[]);
}

/// Installs cuDNN with its parts. `version` is 10,000 × major + 100 × minor + patch.
pub fn install_cudnn(folder: &Path, version: u32, failures: Failures<'_>) {
    let (code, major) =
        (format!("#define VERSION {version}\n{}", include_str!("cudnn.c")), version / 10_000);
    let library = folder.join(format!("libcudnn.so.{major}"));
    build(&library, &code, functions(CUDNN_TABLE, "cudnn"), failures);
    for part in CUDNN_PARTS {
        fs::copy(&library, folder.join(format!("libcudnn_{part}.so.{major}"))).unwrap();
    }
}

/// A folder of stand-ins, which hide whatever the real machine has installed.
pub struct Machine(TempDir);

impl Machine {
    /// One with `driver`, and with libraries for CUDA 12 that serve all GPUs from Volta to Hopper.
    pub fn with(driver: Driver<'_>) -> Self {
        let machine = Self::without_nvrtc(driver);
        install_nvrtc(&machine.path("lib"), (12, 3), "60, 70, 75, 80, 86, 89, 90");
        machine
    }

    pub fn without_nvrtc(driver: Driver<'_>) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        driver.install(&machine.path("driver"));
        install_cublas(&machine.path("lib"), 12);
        install_cudnn(&machine.path("lib"), 91_002, &[]);
        machine
    }

    /// A path inside it. `stubs` and then `driver` are on the loader's path, and the other libraries are
    /// looked for in `lib` and then in `lib64`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes `command` run on this machine.
    pub fn host<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let loader_path = std::env::join_paths(["stubs", "driver"].map(|name| self.path(name)));
        (command.current_dir(&self.0))
            .env("LD_LIBRARY_PATH", loader_path.unwrap())
            .env("GPULANES_CUDA_DIR", self.0.path())
            .env("XDG_CACHE_HOME", self.path("cache"))
    }

    /// Runs the program in its folder. `arguments` are separated by spaces.
    pub fn gpulanes(&self, arguments: &str) -> Outcome {
        run(self.host(program().args(arguments.split(' '))))
    }
}
