//! Which files count as the sources of a command.

use std::fs;

use super::*;

/// Writes the files, and returns the sources of each command line, as paths in the project.
fn sources<const N: usize>(files: &[(&str, &str)], lines: [&str; N]) -> [String; N] {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    for (file, text) in files {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), text.replace("ROOT", root.to_str().unwrap())).unwrap();
    }
    let commands = lines.map(|line| LongCommand {
        arguments: line.split(' ').map(str::to_owned).collect(),
        venv: Some(root.join(".venv")),
        ..LongCommand::default()
    });
    let found = SourceFinder::default().find(&root, &commands.each_ref());
    std::array::from_fn(|index| {
        let files = found[index].0.keys().map(|file| file.strip_prefix(&root).unwrap().to_str().unwrap());
        files.collect::<Vec<_>>().join(" ")
    })
}

#[test]
fn imports_are_followed_through_packages_and_circles_and_data_is_left_out() {
    let files = [
        ("agents/a.py", "import json, beside\ndef f():\n    from shop.orders import find"),
        ("agents/beside.py", "import a"),
        ("shop/__init__.py", ""),
        ("shop/orders/find.py", "from ..db import connect\nfrom . import cache"),
        ("shop/orders/cache.py", ""),
        ("shop/db.py", ""),
        ("shop/unused.py", ""),
        ("src/kit/__main__.py", "import shop.db"),
        ("shop.db", "SQLite format 3\0"),
        ("state.json", "{}"),
    ];
    let [script, module] = sources(&files, ["agents/a.py --db shop.db ./state.json", "-m kit"]);
    assert_eq!(
        script,
        "agents/a.py agents/beside.py shop/__init__.py shop/db.py shop/orders/cache.py shop/orders/find.py"
    );
    assert_eq!(module, "shop/__init__.py shop/db.py src/kit/__main__.py");
}

#[test]
fn a_script_is_found_behind_a_launcher() {
    let files = [
        ("bin/run", "#!/bin/sh\nexec python3 \"$(dirname \"$0\")/a.py\" 2>>./a.log"),
        ("bin/a.py", ""),
        ("a.log", ""),
        ("kit/server.py", ""),
        (".venv/bin/shop", "#!ROOT/.venv/bin/python\nfrom shop.cli import main"),
        (".venv/lib/python3.12/site-packages/shop.pth", "ROOT/packages/shop\n"),
        ("packages/shop/shop/cli.py", ""),
    ];
    let found = sources(&files, ["bin/run", "run --directory kit server.py", "run kit.server:app", "run shop"]);
    assert_eq!(
        found,
        ["bin/a.py bin/run", "kit/server.py", "kit/server.py", ".venv/bin/shop packages/shop/shop/cli.py"]
    );
}

#[test]
fn javascript_is_followed_outside_node_modules() {
    let files = [
        ("a.js", "require('./lib'); require('./node_modules/x'); fs.writeFileSync('./state.json', '')"),
        ("lib/index.js", "import { b } from \"../b.js\";"),
        ("b.ts", ""),
        ("node_modules/x/index.js", ""),
        ("state.json", ""),
    ];
    assert_eq!(sources(&files, ["a.js"]), ["a.js b.ts lib/index.js"]);
}

#[test]
fn a_changed_path_or_a_computed_import_widens_the_search_to_the_project() {
    let files = [
        ("path.py", "sys.path.insert(0, LIB)\nimport helper"),
        ("dynamic.py", "importlib.import_module(name)"),
        ("vendor/lib/helper.py", "import deeper"),
        ("vendor/lib/deeper/__init__.py", ""),
        ("plugins/one.py", ""),
        ("env/pyvenv.cfg", ""),
        ("env/bin/helper.py", ""),
        (".venv/helper.py", ""),
        ("node_modules/helper.py", ""),
    ];
    let [path, dynamic] = sources(&files, ["path.py", "dynamic.py"]);
    assert_eq!(path, "path.py vendor/lib/deeper/__init__.py vendor/lib/helper.py");
    assert_eq!(dynamic, "dynamic.py plugins/one.py vendor/lib/deeper/__init__.py vendor/lib/helper.py");
}

#[test]
fn a_copy_of_the_sdk_does_not_widen_the_search() {
    let files = [
        ("a.py", "import muster"),
        ("muster/__init__.py", "import_module(name)"),
        ("muster/_host.py", ""),
        ("b.py", ""),
    ];
    assert_eq!(sources(&files, ["a.py"]), ["a.py muster/__init__.py"]);
}
