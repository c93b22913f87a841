//! The hand-written bindings, compared with rdma-core's headers by a C compiler.

use std::fmt::Write;
use std::process::Command;

#[allow(dead_code)]
#[path = "../../src/verbs/sys/abi.rs"]
mod abi;

/// C expressions, each with the value that the bindings take it to have.
fn claims() -> Vec<(String, usize)> {
    let mut all =
        Vec::from_iter((abi::CONSTANTS.iter()).map(|&(name, value)| (name.into(), value)));
    for &(name, whole, fields) in abi::LAYOUT {
        if let Some([size, alignment]) = whole {
            all.push((format!("sizeof(struct {name})"), size));
            all.push((format!("_Alignof(struct {name})"), alignment));
        }
        for &(field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
            all.push((format!("offsetof(struct {name}, {field})"), offset));
            all.push((format!("sizeof(((struct {name} *)0)->{field})"), size));
        }
    }
    // The two members of an event's union begin alike.
    let twins = [
        (
            "ud.private_data",
            std::mem::offset_of!(abi::CmEvent, private_data),
        ),
        (
            "conn.private_data_len",
            std::mem::offset_of!(abi::CmEvent, private_data_len),
        ),
    ];
    all.extend(
        twins.map(|(field, at)| (format!("offsetof(struct rdma_cm_event, param.{field})"), at)),
    );
    all
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn every_size_offset_and_constant_is_that_of_the_headers() {
    let claims = claims();
    let mut source =
        String::from("#include <stdio.h>\n#include <rdma/rdma_cma.h>\nint main(void) {\n");
    for (expression, _) in &claims {
        writeln!(source, r#"printf("%zu\n", (size_t)({expression}));"#).unwrap();
    }
    let program = format!("{}/verbs-layout", env!("CARGO_TARGET_TMPDIR"));
    let file = format!("{program}.c");
    std::fs::write(&file, source + "}\n").unwrap();
    let compiled = Command::new("cc").args([&file, "-o", &program]).status();
    assert!(compiled.unwrap().success());

    let output = String::from_utf8(Command::new(&program).output().unwrap().stdout).unwrap();
    assert_eq!(output.lines().count(), claims.len());
    let wrong = (claims.iter().zip(output.lines())).filter(|((_, ours), c)| ours.to_string() != *c);
    let wrong = wrong.map(|((expression, ours), c)| format!("{expression} is {c}, not {ours}"));
    assert_eq!(Vec::from_iter(wrong), [""; 0]);
    println!("{} values agree", claims.len());
    for path in [file, program] {
        std::fs::remove_file(path).unwrap();
    }
}
