use std::fs;

use super::*;

const ROW: &str = "allreduce,1024,65536,nvls_tree,simple,8,4,32";

fn parse(text: &str) -> Result<Table, BadRow> {
    Table::parse(text.as_bytes())
}

/// From few values, so that rows overlap and questions meet their edges.
fn random_row(random: &mut fastrand::Rng) -> Row {
    let mut maybe = |most| Some(random.u32(1..=2 * most)).filter(|&it| it <= most);
    let (channels, nodes, pipe_ops, registered) = (maybe(4), maybe(2), maybe(2), maybe(2));
    let least = random.u64(..20);
    Row {
        collective: Collective::ALL[random.usize(..2)],
        bytes: least..=[random.u64(least..20), u64::MAX][usize::from(random.u8(..8) == 0)],
        choice: Choice {
            algorithm: Algorithm::ALL[random.usize(..3)],
            protocol: Protocol::ALL[random.usize(..3)],
            channels,
        },
        nodes,
        ranks: random.choice([None, Some(8), Some(16)]).unwrap(),
        pipe_ops,
        registered: registered.map(|it| it == 1),
    }
}

#[test]
fn the_index_finds_what_a_scan_of_the_rows_finds() {
    let mut found = 0;
    for seed in 0..200 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let table = Table::from_iter((0..random.usize(..60)).map(|_| random_row(random)));
        assert_eq!(parse(&table.to_string()).as_ref(), Ok(&table));
        let (shape, carries_ll) = (
            Shape {
                nodes: random.u32(1..=2),
                ranks: 8,
            },
            random.bool(),
        );
        let rules = Rules::new(&table, shape, carries_ll);
        for bytes in (0..22).chain([u64::MAX]) {
            let question = Question {
                pipe_ops: random.u32(1..=3),
                registered: random.bool(),
                ..Question::new(Collective::ALL[random.usize(..2)], bytes)
            };
            let some = Cells::ALL.iter().filter(|_| random.bool());
            let allowed: Cells = some.chain([(Algorithm::Ring, Protocol::Simple)]).collect();
            let first = table.rows().find(|(_, row)| {
                row.collective == question.collective
                    && row.bytes.contains(&bytes)
                    && row.nodes.is_none_or(|it| it == shape.nodes)
                    && row.ranks.is_none_or(|it| it == shape.ranks)
                    && row.pipe_ops.is_none_or(|it| it == question.pipe_ops)
                    && row.registered.is_none_or(|it| it == question.registered)
                    && allowed.contains(row.choice.algorithm, row.choice.protocol)
                    && (carries_ll || shape.nodes == 1 || row.choice.protocol == Protocol::Simple)
            });
            let expected = first.map(|(line, row)| (Source::Table { line }, row.choice));
            assert_eq!(
                rules.decide(question, allowed, |_| None).choice,
                expected,
                "seed {seed}"
            );
            found += usize::from(first.is_some());
        }
    }
    assert!(found > 500, "{found}");
}

#[test]
fn ll_is_not_withheld_where_the_user_has_left_nothing_else() {
    let rules = Rules::new(&Table::default(), Shape { nodes: 2, ranks: 2 }, false);
    let only_ll = Cells::from_iter([(Algorithm::Ring, Protocol::Ll)]);
    let decision = rules.decide(Question::new(Collective::AllReduce, 8), only_ll, |_| None);
    assert_eq!(decision, Decision::default());
}

#[test]
fn a_table_is_read_as_people_and_spreadsheets_save_it() {
    let expected = parse(ROW).unwrap();
    for text in [
        format!("\u{feff}# Ours, \"new\r\n\r\n{ROW},-1,-1\r\n"),
        format!("\"# A comment, quoted\",,\r,,,,\r  # Indented\r{ROW},,,,"),
        format!("Collective,Min bytes,Max bytes,Algorithm,Protocol,Channels,Nodes,Ranks\n{ROW}"),
        format!("# a, b, c, d, e, f, g, h, i\n{}", ROW.replace(',', ";")),
        ROW.replace(',', "\t"),
        "Note,nRanks,nNodes,channels,protocol,algorithm,max_bytes,min_bytes,# collective_type\n\
         \"Fast, ring is not\",32,4,8,simple,nvls_tree,65536,1024,allreduce"
            .into(),
        "All_Reduce , 1K,\"64 KiB\", NVLSTree ,SIMPLE,8.0,4,32".into(),
        "allreduce,1024.00,\"65,536\",nvls_tree,simple,8,4,32 # Ours, measured".into(),
    ] {
        let table = parse(&text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
        assert_eq!(
            (table.to_string(), table.digest()),
            (expected.to_string(), expected.digest())
        );
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_cause() {
    for (from, to, cause) in [
        (
            "allreduce",
            "alltoall",
            "collective_type \"alltoall\" is not valid",
        ),
        (
            "simple",
            "\x1b[2J",
            r#"protocol "\u{1b}[2J" is not valid: expected one of ll, ll128, simple"#,
        ),
        (",32", "", "expected 8 to 10 fields"),
        (",32", ",32,1,1,1", "but found 11"),
        ("65536", "512", "min_bytes 1024 is more than max_bytes 512"),
        ("65536", "4.29E+09", "max_bytes \"4.29E+09\" is not valid"),
        ("65536", "65.000", "max_bytes \"65.000\" is not valid"),
        ("65536", "\"6,55\"", "max_bytes \"6,55\" is not valid"),
        ("65536", "99999999999999999999", "max_bytes"),
        ("1024", "", "min_bytes \"\" is not valid"),
        (
            ",8,",
            ",65,",
            "channels \"65\" is not valid: expected -1, or a whole number from 0 to 64",
        ),
        (",4,", ",0,", "nNodes \"0\""),
        (",4,32", ",32,4", "nNodes 32 is more than nRanks 4"),
        (",32", ",32,1,2", "regBuff \"2\""),
        (",32", ",32,#N/A,1", "numPipeOps \"#N/A\""),
        (
            ROW,
            "min_bytes,max_bytes,algorithm,protocol",
            "the header lacks collective_type",
        ),
        (
            ROW,
            "coll,min_bytes,max_bytes,algo,old algo",
            "more than one name like algorithm",
        ),
        ("nvls", "\"nvls", "expected 8 to 10 fields"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let text = ["# Ours", ROW, "", &ROW.replace(from, to), "", ROW].join(end);
            let error = parse(&text).unwrap_err();
            assert!(
                error.line == 4 && error.cause.contains(cause),
                "{text:?}: {error}"
            );
        }
    }
}

#[test]
fn a_table_has_a_limit_and_must_be_a_file() {
    let rows = |count| format!("{ROW}\n").repeat(count);
    assert_eq!(parse(&rows(Table::MAX_ROWS)).unwrap().rows().len(), 10_000);
    let error = parse(&rows(Table::MAX_ROWS + 1)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "line 10001: a table has at most 10000 rows"
    );

    let folder = tempfile::tempdir().unwrap();
    let error = |path| Table::read(path).unwrap_err().to_string();
    let large = folder.path().join("large");
    fs::write(&large, vec![b'#'; Table::MAX_BYTES as usize + 1]).unwrap();
    assert!(error(&large).ends_with("is larger than the limit of 4 MiB"));
    assert!(error(folder.path()).contains("cannot be read"));
}

#[test]
fn a_row_must_fit_its_header() {
    let header = "coll,min_bytes,max_bytes,algo,proto,channels,nodes,ranks";
    let cause = parse(&format!("{header}\n{ROW},1")).unwrap_err().cause;
    assert!(cause.contains("expected 8 fields, but found 9"), "{cause}");
}
