//! The header declares just what the library defines. The sources are written out as C, which must
//! compile after the header.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use multirail::transfer::{MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES};
use syn::{Expr, FnArg, GenericArgument, Item, Lit, PathArguments, ReturnType, Type};

const HEADER: &str = include_str!("../include/multirail.h");

fn snake_case(name: &str) -> String {
    let words = name.chars().map(|letter| match letter.is_uppercase() {
        true => format!("_{}", letter.to_lowercase()),
        false => letter.into(),
    });
    format!("multirail{}", String::from_iter(words))
}

fn pointer_to(target: &Type, is_mutable: bool) -> String {
    let qualifier = if is_mutable { "" } else { " const" };
    format!("{}{qualifier} *", c_type(target))
}

fn c_type(rust: &Type) -> String {
    let last = match rust {
        Type::Reference(it) => return pointer_to(&it.elem, it.mutability.is_some()),
        Type::Ptr(it) => return pointer_to(&it.elem, it.mutability.is_some()),
        Type::Path(it) => it.path.segments.last().unwrap(),
        _ => panic!("C has no such type"),
    };
    let inner = match &last.arguments {
        PathArguments::AngleBracketed(it) => it.args.last(),
        _ => None,
    };
    match (last.ident.to_string().as_str(), inner) {
        ("Option", Some(GenericArgument::Type(inner))) => c_type(inner),
        ("Out" | "Box", Some(GenericArgument::Type(inner))) => pointer_to(inner, true),
        ("usize", _) => "size_t".into(),
        ("u32", _) => "uint32_t".into(),
        ("u64", _) => "uint64_t".into(),
        (name, _) => (name.strip_prefix("c_")).map_or_else(|| snake_case(name), Into::into),
    }
}

fn number(expression: &Expr) -> String {
    match expression {
        Expr::Unary(negative) => format!("-{}", number(&negative.expr)),
        Expr::Lit(syn::ExprLit {
            lit: Lit::Int(it), ..
        }) => it.to_string(),
        _ => panic!("a status is a number"),
    }
}

/// Each name that `item` exports, and C that holds the header to it.
fn exports(item: &Item) -> Vec<(String, String)> {
    match item {
        Item::Fn(function) if function.sig.abi.is_some() => {
            let arguments = Vec::from_iter(function.sig.inputs.iter().map(|it| match it {
                FnArg::Typed(it) => c_type(&it.ty),
                FnArg::Receiver(_) => unreachable!(),
            }));
            let result = match &function.sig.output {
                ReturnType::Type(_, result) => c_type(result),
                ReturnType::Default => "void".into(),
            };
            let (name, arguments) = (function.sig.ident.to_string(), arguments.join(", "));
            let arguments = if arguments.is_empty() {
                "void"
            } else {
                &arguments
            };
            let check = format!("_Generic(&{name}, {result} (*)({arguments}): 1, default: 0)");
            vec![(name, check)]
        }
        Item::Enum(status) if status.ident == "Status" => {
            Vec::from_iter(status.variants.iter().map(|it| {
                let name = snake_case(&it.ident.to_string()).to_uppercase();
                let check = format!("{name} == {}", number(&it.discriminant.as_ref().unwrap().1));
                (name, check)
            }))
        }
        _ => Vec::new(),
    }
}

#[test]
fn the_header_declares_what_the_library_defines() {
    let mut defined = Vec::new();
    for file in fs::read_dir("src").unwrap() {
        let source = syn::parse_file(&fs::read_to_string(file.unwrap().path()).unwrap()).unwrap();
        defined.extend(source.items.iter().flat_map(exports));
    }
    // The name of a function comes before a parenthesis, and that of a status before its value.
    let declared = HEADER.lines().filter_map(|line| {
        let name = line.split_once('(').or(line.split_once(" = "))?.0;
        let name = name.rsplit([' ', '*']).next()?;
        name.to_lowercase()
            .starts_with("multirail_")
            .then_some(name)
    });
    let names = BTreeSet::from_iter(defined.iter().map(|it| it.0.as_str()));
    assert_eq!(BTreeSet::from_iter(declared), names);

    let limits = [
        format!("MULTIRAIL_MAX_NAME_BYTES == {MAX_NAME_BYTES}"),
        format!("MULTIRAIL_MAX_NOTIFICATION_BYTES == {MAX_NOTIFICATION_BYTES}"),
    ];
    let checks = defined.iter().map(|it| &it.1).chain(&limits);
    let checks = String::from_iter(checks.map(|it| format!("_Static_assert({it}, \"{it}\");\n")));
    let source = tempfile::NamedTempFile::new().unwrap();
    fs::write(&source, format!("{HEADER}{checks}")).unwrap();
    let compiler = env::var_os("CC").unwrap_or("cc".into());
    let flags = "-std=c11 -pedantic -Wall -Wextra -Werror -fsyntax-only -x c".split(' ');
    let status = Command::new(compiler)
        .args(flags)
        .arg(source.path())
        .status();
    assert!(status.unwrap().success());
}
