//! The manual's commands run, and its links lead somewhere.
//!
//! | Fence | What happens to it |
//! |---|---|
//! | `sh` | It runs under `bash -e` in the page's scratch directory, with `dist/bin` on `PATH` |
//! | `sh checkout` | The same, at the root of the repository |
//! | `sh manual` | Nothing: it needs a cluster, a network or a long time |
//! | `LANGUAGE file=NAME` | It is saved in the scratch directory |
//! | `text`, and other languages | Nothing |
//!
//! Each page has a host of its own, whose only network is loopback.

use ferrule_test::{Host, Process, in_dist, in_workspace};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use std::path::{Path, PathBuf};
use std::{env, fs, time::Duration};

const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Page {
    path: PathBuf,
    /// The words after each fence, and the text inside it.
    blocks: Vec<(String, String)>,
    links: Vec<String>,
    anchors: Vec<String>,
}

impl Page {
    fn all() -> Vec<Self> {
        let docs = fs::read_dir(in_workspace("docs")).unwrap().map(|entry| entry.unwrap().path());
        let paths = docs.filter(|path| is_markdown(path)).chain([in_workspace("README.md")]);
        paths.map(Self::read).collect()
    }

    fn read(path: PathBuf) -> Self {
        let source = fs::read_to_string(&path).unwrap();
        let (mut page, mut fence, mut text) =
            (Self { path, ..Self::default() }, None, String::new());
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    if let CodeBlockKind::Fenced(words) = kind {
                        fence = Some(words.into_string());
                    }
                }
                Event::Text(more) | Event::Code(more) => text += &more,
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push((fence.take().unwrap_or_default(), text.clone()));
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                _ => {}
            }
        }
        page
    }

    fn resolves(&self, link: &str) -> bool {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = match file {
            "" => self.path.clone(),
            _ => self.path.parent().unwrap().join(file),
        };
        let names_heading = !anchor.is_empty() && is_markdown(&target);
        target.exists()
            && (!names_heading || Self::read(target).anchors.iter().any(|it| it == anchor))
    }
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

/// What the forges make of a heading.
fn anchor(heading: &str) -> String {
    let is_kept = |c: char| c.is_alphanumeric() || "-_".contains(c);
    heading.to_lowercase().replace(' ', "-").replace(|c| !is_kept(c), "")
}

fn run_script(host: &Host, directory: &Path, script: &str) {
    let mut bash = host.command("env");
    bash.arg("--chdir").arg(directory).args(["bash", "-e", "-o", "pipefail", "-c", script]);
    bash.env("PATH", format!("{}:{}", in_dist("bin").display(), env::var("PATH").unwrap()));
    bash.env("PKG_CONFIG_PATH", in_dist("lib/pkgconfig"));
    bash.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    Process::spawn(&mut bash).within(TIME_LIMIT).wait().succeeded();
}

#[test]
fn every_command_succeeds() {
    let mut scripts = 0;
    for page in Page::all() {
        let (host, name) = (Host::boot(), page.path.display());
        for (fence, text) in &page.blocks {
            let directory = match Vec::from_iter(fence.split_whitespace())[..] {
                ["sh"] => host.directory().into(),
                ["sh", "checkout"] => in_workspace("."),
                ["sh", "manual"] => continue,
                [_, file] if file.starts_with("file=") => {
                    fs::write(host.directory().join(&file["file=".len()..]), text).unwrap();
                    continue;
                }
                [] | ["sh" | "bash" | "shell" | "console", ..] => {
                    panic!(
                        "{name}: mark this as `sh`, `sh checkout`, `sh manual` or `text`:\n{text}"
                    )
                }
                _ => continue,
            };
            println!("{name}: {}", text.lines().next().unwrap_or_default());
            run_script(&host, &directory, text);
            scripts += 1;
        }
    }
    assert!(scripts > 0);
}

#[test]
fn every_relative_link_resolves() {
    let mut broken = Vec::new();
    for page in Page::all() {
        let relative = page.links.iter().filter(|link| !link.contains(':'));
        let unresolved = relative.filter(|link| !page.resolves(link));
        broken.extend(unresolved.map(|link| format!("{}: {link}", page.path.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
