//! Finds the source files that a worker or an MCP server loads, so that an edit restarts only the programs it concerns.
//!
//! It starts at the words of the command, and follows what each file refers to. That needs no help from the process, so
//! it works for any SDK or server, for an import inside a function, and for a program that does not start. It also
//! leaves the project's other files alone, however many they are.
//!
//! `python` reads the imports of a module, and `files` does the rest of the reading.

mod files;
mod python;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::files::{
    Content, ContentCache, Stamp, editable_folders, has_code_extension, is_in_sdk, is_installed, python_files,
};
use self::python::is_dotted_name;

/// What JavaScript and TypeScript may leave off the path of a module.
const IMPLIED_ENDINGS: [&str; 7] = ["", ".js", ".ts", ".jsx", ".tsx", "/index.js", "/index.ts"];

/// A command that keeps running, and so reads its code only once.
#[derive(Default)]
pub(super) struct LongCommand {
    /// The path of the program, if it was found.
    pub program: Option<PathBuf>,
    pub arguments: Vec<String>,
    pub python_path: Vec<PathBuf>,
    pub venv: Option<PathBuf>,
}

/// Source files, each with a mark that changes when it is saved.
#[derive(Debug, Default)]
pub(super) struct Sources(BTreeMap<PathBuf, Stamp>);

/// Lives as long as its supervisor, and remembers what it has read.
#[derive(Default)]
pub(super) struct SourceFinder(ContentCache);

impl SourceFinder {
    /// Returns the sources of each command, as they are now. The commands run in `root`.
    pub fn find(&mut self, root: &Path, commands: &[&LongCommand]) -> Vec<Sources> {
        let root = root.canonicalize().unwrap_or_else(|_| root.to_owned());
        let mut searches: Vec<_> = commands.iter().map(|command| Search::start(&root, command, &mut self.0)).collect();
        let scripts: HashSet<_> = searches.iter().flat_map(|search| search.sources.0.keys().cloned()).collect();
        // The project is listed only for a command whose imports do not tell enough.
        let modules = OnceCell::new();
        let modules = || modules.get_or_init(|| python_files(&root));
        for search in &mut searches {
            search.follow_imports(&mut self.0, None);
            if search.changes_path {
                search.follow_imports(&mut self.0, Some(&folders_by_name(&root, modules())));
            }
            if search.is_dynamic {
                let loadable = modules().iter().filter(|file| !scripts.contains(*file));
                search.sources.0.extend(loadable.filter_map(|file| Some((file.clone(), Stamp::of(file)?))));
            }
        }
        searches.into_iter().map(|search| search.sources).collect()
    }
}

/// For each name of a module or a package in the project, the folders in which it could be imported by that name.
type FoldersByName = HashMap<OsString, BTreeSet<PathBuf>>;

fn folders_by_name(root: &Path, modules: &[PathBuf]) -> FoldersByName {
    let mut folders = FoldersByName::new();
    for path in modules.iter().flat_map(|module| module.ancestors().take_while(|path| *path != root)) {
        if let (Some(name), Some(folder)) = (path.file_stem(), path.parent()) {
            folders.entry(name.to_owned()).or_default().insert(folder.to_owned());
        }
    }
    folders
}

/// The search for one command's sources. `start` finds the scripts that it runs, and `follow_imports` their modules.
#[derive(Default)]
struct Search {
    sources: Sources,
    /// The folders in which an absolute import is looked for.
    python_path: BTreeSet<PathBuf>,
    /// Each import that has been seen. A relative one has the folder that it starts from.
    imports: Vec<(Option<PathBuf>, String)>,
    changes_path: bool,
    is_dynamic: bool,
}

impl Search {
    fn start(root: &Path, command: &LongCommand, cache: &mut ContentCache) -> Self {
        let mut search = Self::default();
        search.python_path.extend([root.to_owned(), root.join("src")]);
        search.python_path.extend(command.python_path.iter().map(|folder| root.join(folder)));
        search.python_path.extend(command.venv.iter().flat_map(|venv| editable_folders(venv)));

        // An argument may name the folder that the others are relative to, as in `uv run --directory kit server.py`.
        let named = || command.arguments.iter().map(|word| root.join(word));
        let folders: Vec<_> = named().filter(|path| path.is_dir()).chain([root.to_owned()]).collect();
        let mut candidates: Vec<_> = command.program.iter().cloned().chain(named()).collect();
        candidates.extend(search.read_words(&command.arguments.join(" "), &folders));
        // A launcher such as `uv run` finds a package's scripts here.
        let scripts = command.venv.clone().unwrap_or_else(|| root.join(".venv")).join("bin");
        candidates.extend(command.arguments.iter().map(|word| scripts.join(word)));
        search.python_path.extend(folders);

        while let Some(candidate) = candidates.pop() {
            let Some((file, content)) = search.add(&candidate, cache) else { continue };
            let folder = file.parent().unwrap_or(root).to_owned();
            match &*content {
                Content::Script(text) => candidates.extend(search.read_words(text, &[folder, root.to_owned()])),
                _ => _ = search.python_path.insert(folder),
            }
        }
        // A compiled program is not text, but a new build of it is an edit too.
        search.sources.0.extend(command.program.iter().filter_map(|file| Some((file.clone(), Stamp::of(file)?))));
        search
    }

    /// Reads a command line, or a script that is not Python. Notes the Python modules that it runs, and returns the
    /// paths that its other words may stand for.
    fn read_words(&mut self, text: &str, folders: &[PathBuf]) -> Vec<PathBuf> {
        let mut paths = BTreeSet::new();
        let mut previous = "";
        for word in text.split(|c: char| c.is_whitespace() || "\"'`()=;,".contains(c)).filter(|word| !word.is_empty()) {
            // `server.py:app` and `package.server:app` name an object in a module.
            let (name, object) = word.split_once(':').unwrap_or((word, ""));
            if is_dotted_name(name) && (previous == "-m" || is_dotted_name(object)) {
                self.imports.push((None, format!("{name}.__main__")));
            }
            if name.starts_with("./") || name.starts_with("../") {
                let stem = name.strip_suffix(".js").unwrap_or(name);
                paths.extend(IMPLIED_ENDINGS.map(|ending| format!("{stem}{ending}")));
            } else if has_code_extension(Path::new(name)) {
                paths.insert(name.to_owned());
                // A shell script usually computes its own folder, as in `$HERE/agent.py`.
                paths
                    .extend(name.split_once('/').filter(|_| name.starts_with(['$', '/'])).map(|(_, rest)| rest.into()));
            }
            previous = word;
        }
        folders.iter().flat_map(|folder| paths.iter().map(|path| folder.join(path))).collect()
    }

    /// Adds the modules that are imported, directly or not. `elsewhere` has more folders to look in.
    fn follow_imports(&mut self, cache: &mut ContentCache, elsewhere: Option<&FoldersByName>) {
        let mut visited = HashMap::new();
        let mut next = 0;
        while let Some((start, name)) = self.imports.get(next).cloned() {
            next += 1;
            let top = OsString::from(name.split('.').next().unwrap_or_default());
            let others = elsewhere.and_then(|folders| folders.get(&top)).into_iter().flatten();
            let folders =
                start.map_or_else(|| self.python_path.iter().chain(others).cloned().collect(), |one| vec![one]);
            for mut path in folders {
                for part in name.split('.').filter(|part| !part.is_empty()) {
                    path.push(part);
                    let is_package = *visited.entry(path.clone()).or_insert_with(|| {
                        self.add(&path.with_extension("py"), cache);
                        self.add(&path.join("__init__.py"), cache);
                        path.is_dir()
                    });
                    if !is_package {
                        break;
                    }
                }
            }
        }
    }

    /// Adds a file and notes its imports, if it is code of the user's that is not yet known. Returns its real path.
    fn add(&mut self, path: &Path, cache: &mut ContentCache) -> Option<(PathBuf, Arc<Content>)> {
        let stamp = Stamp::of(path)?;
        let file = path.canonicalize().ok().filter(|file| !is_installed(file) && !self.sources.0.contains_key(file))?;
        let content = cache.get(&file, stamp);
        match &*content {
            Content::Data => return None,
            Content::Script(_) => {}
            Content::Python(imports) => {
                if (imports.changes_path || imports.is_dynamic) && !is_in_sdk(&file) {
                    self.changes_path |= imports.changes_path;
                    self.is_dynamic |= imports.is_dynamic;
                }
                for name in &imports.names {
                    let dots = name.len() - name.trim_start_matches('.').len();
                    let start = file.ancestors().nth(dots).filter(|_| dots > 0);
                    self.imports.push((start.map(Path::to_owned), name.clone()));
                }
            }
        }
        self.sources.0.insert(file.clone(), stamp);
        Some((file, content))
    }
}
