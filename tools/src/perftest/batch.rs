//! Batch files: each line is a name and then the options of a test.

use super::options::{Flags, Options};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Args, Command, Parser};
use std::path::{Path, PathBuf};

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct Line {
    #[command(flatten)]
    flags: Flags,
}

/// A line of each file, laid over the command line.
pub struct Combination {
    pub names: Vec<String>,
    pub flags: Flags,
}

/// Every combination of the files' lines. The last file varies fastest.
pub fn expand(base: &Flags, files: &[PathBuf]) -> Result<Vec<Combination>> {
    let mut all = vec![Combination { names: Vec::new(), flags: base.clone() }];
    for file in files {
        let lines = read(file)?;
        let extend = |so_far: &Combination, (name, flags): &(String, Flags)| Combination {
            names: so_far.names.iter().chain([name]).cloned().collect(),
            flags: flags.over(&so_far.flags),
        };
        all = all.iter().flat_map(|each| lines.iter().map(|line| extend(each, line))).collect();
    }
    Ok(all)
}

fn read(file: &Path) -> Result<Vec<(String, Flags)>> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let mut tests = Vec::new();
    for (number, line) in (1..).zip(decode(&bytes).replace("\r\n", "\n").split(['\n', '\r'])) {
        tests.extend(parse(line).with_context(|| format!("{}, line {number}", file.display()))?);
    }
    ensure!(!tests.is_empty(), "{} has no tests", file.display());
    Ok(tests)
}

/// UTF-8, or the UTF-16 that PowerShell writes. Joined files have byte-order marks in the middle.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "")
}

fn parse(line: &str) -> Result<Option<(String, Flags)>> {
    let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#')).peekable();
    let Some(name) = words.next() else { return Ok(None) };
    if name.starts_with('-') {
        bail!("a line starts with a name for its test, not with '{name}'");
    }
    // Otherwise a title, or a file that is no batch file, would run as a test.
    ensure!(words.peek().is_some(), "'{name}' has no options; a comment starts with #");
    Ok(Some((name.into(), Line::try_parse_from(words).map_err(explain)?.flags)))
}

/// Without the usage, which is that of no command.
fn explain(error: clap::Error) -> anyhow::Error {
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_named = |option: &Arg| {
        option.get_short().is_some_and(|short| word == format!("-{short}"))
            || option.get_long().is_some_and(|long| word == format!("--{long}"))
    };
    let command = Options::augment_args(Command::default());
    if error.kind() == ErrorKind::UnknownArgument && command.get_arguments().any(is_named) {
        return anyhow!("{word} is for the whole run; give it on the command line");
    }
    let text = error.to_string();
    anyhow!("{}", text.trim_start_matches("error: ").split("\n\n").next().unwrap_or(&text))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names, size and iterations of each test that `files` hold.
    fn summary(base: &str, files: &[&[u8]]) -> Result<Vec<String>> {
        let folder = tempfile::tempdir()?;
        let paths: Vec<_> = (0..files.len()).map(|n| folder.path().join(n.to_string())).collect();
        paths.iter().zip(files).try_for_each(|(path, bytes)| std::fs::write(path, bytes))?;
        let describe = |Combination { names, flags }| {
            format!(
                "{} {:?} {:?}",
                names.join("/"),
                flags.size.unwrap().0,
                flags.iterations.unwrap()
            )
        };
        let base = Line::try_parse_from(base.split_whitespace())?.flags;
        Ok(expand(&base, &paths)?.into_iter().map(describe).collect())
    }

    #[test]
    fn files_multiply_and_later_options_win() {
        let files: [&[u8]; 2] = [b"small -s 8\nbig -s 1k -n 5\n", b"a -t tag_lat\nb -n 1 -n 2\n"];
        let expected = ["small/a [8] 9", "small/b [8] 2", "big/a [1024] 5", "big/b [1024] 2"];
        assert_eq!(summary("-n 9 -s 3", &files).unwrap(), expected);
    }

    #[test]
    fn files_read_alike_however_they_were_saved() {
        let clean = "one -s 8 -n 1\ntwo -s 16,48 -n 2\n";
        let marked = format!("\u{feff}{clean}");
        let variants = [
            clean.replace('\n', "\r\n").into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            clean.replace(' ', "\t").into_bytes(),
            clean.replace('\n', " # why\n\n \t\n# note\n").into_bytes(),
            clean.trim_end().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into_bytes(),
        ];
        for variant in variants {
            assert_eq!(summary("", &[&variant]).unwrap(), ["one [8] 1", "two [16, 48] 2"]);
        }
    }

    #[test]
    fn an_error_names_the_line() {
        let error = summary("", &[b"\r\ngood -s 8\r\nbad -s eight\r\n"]).unwrap_err();
        assert!(format!("{error:#}").contains("line 3: invalid value 'eight'"), "{error:#}");
    }
}
