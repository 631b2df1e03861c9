//! Builds a folder of cases into a program, which lists them, or runs the one that it is given.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::c::{ROOT, compiler, run, static_link_flags};
use support::tools;
use tempfile::TempDir;

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(ROOT).join(path)
}

pub struct Program(TempDir);

impl Program {
    pub fn build(compiler_name: &str, folder: &str, flags: &[&str]) -> Program {
        Program::linked_with(compiler_name, folder, flags, static_link_flags())
    }

    pub fn linked_with(
        compiler_name: &str,
        folder: &str,
        flags: &[&str],
        libraries: impl IntoIterator<Item = PathBuf>,
    ) -> Program {
        let program = Program(tempfile::tempdir().unwrap());
        let main = program.0.path().join("main.o");
        let main_source = in_repository("tests/c/cases/main.c");
        run(compiler("cc").arg("-c").arg(&main_source).arg("-o").arg(&main));
        let files = fs::read_dir(in_repository("tests/c").join(folder)).unwrap();
        let sources = files.map(|file| file.unwrap().path()).filter(|path| {
            *path != main_source && path.extension().is_some_and(|it| it == "c" || it == "cc")
        });
        let mut command = compiler(compiler_name);
        command.arg("-D_GNU_SOURCE").args(flags).args(sources).arg(main).args(libraries);
        run(command.arg("-o").arg(program.path()));
        program
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("cases")
    }

    pub fn cases(&self) -> Vec<String> {
        let cases: Vec<_> = run(&mut self.command()).lines().map(str::to_owned).collect();
        assert!(cases.len() > 10, "{cases:?}");
        cases
    }

    pub fn case(&self, name: &str) -> Command {
        let mut command = self.command();
        command.arg(name).env("ARACHNE_SOCKET", self.0.path().join("no daemon"));
        command
    }

    /// Older sanitizers cannot start under the address randomisation of newer kernels. A container may
    /// forbid turning that off.
    fn command(&self) -> Command {
        let mut fixed = tools::command("setarch");
        if fixed.args(["-R", "true"]).output().unwrap().status.success() {
            let mut command = tools::command("setarch");
            command.arg("-R").arg(self.path());
            return command;
        }
        Command::new(self.path())
    }
}
