//! The policies in the docs load, and the campaign in them runs.

use crate::harness::*;

#[tokio::test]
async fn every_policy_in_the_docs_passes_check() {
    let (setup, mut checked) = (Setup::new("check", "", "sandbox"), 0);
    let pages = std::fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in
        pages.filter(|path| path.extension().is_some_and(|kind| kind == "md")).chain([project_file("README.md").into()])
    {
        for block in std::fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            setup.write("policy.toml", block.split("```").next().unwrap());
            let (code, said) = run(command(&setup.path("")).args(["check", "policy.toml"])).await;
            assert_eq!(code, 0, "{page:?}: {said}");
            checked += 1;
        }
    }
    assert!(checked >= 4);
}

#[tokio::test]
async fn the_manuals_campaign_runs_as_typed() {
    let (page, folder) =
        (std::fs::read_to_string(project_file("docs/campaigns.md")).unwrap(), tempfile::tempdir().unwrap());
    let line = page.lines().find(|line| line.starts_with("paceline send") && line.ends_with("--sandbox")).unwrap();
    std::os::unix::fs::symlink(project_file("examples"), folder.path().join("examples")).unwrap();
    let mut shell = tokio::process::Command::new("sh");
    let (code, said) =
        run(shell.current_dir(&folder).args(["-c", &line.replacen("paceline", env!("CARGO_BIN_EXE_paceline"), 1)]))
            .await;
    assert!(code == 0 && said.contains("3 of 3 rows are sent"), "{said}");
}
