//! `init` and `check`, and the exit code of a command that is used wrongly.

use crate::harness::*;

#[tokio::test]
async fn what_init_prints_passes_check() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, expected) in [
        (&["init"][..], "/*\n  refuses over 100 a minute (token bucket), for each client_ip [api]\n"),
        (&["init", "--preset", "ycloud"], "    on the plan high_throughput: 1000 a second (token bucket)\n"),
    ] {
        let (code, policy) = run(command(folder.path()).args(flags)).await;
        assert_eq!(code, 0, "{flags:?}: {policy}");
        std::fs::write(folder.path().join("policy.toml"), policy).unwrap();
        assert_exits(command(folder.path()).args(["check", "policy.toml"]), 0, expected).await;
    }
}

#[tokio::test]
async fn a_bad_policy_exits_with_2_and_creates_no_state() {
    let setup = Setup::new("serve", "[quotas.api]\nlimitz = []\n", "sandbox");
    let said = assert_exits(&mut setup.command(), 2, "policy.toml:2:1").await;
    assert_contains!(said, "needs `per");
    assert!(!setup.path("state").exists(), "the state folder was created");
}

#[tokio::test]
async fn bad_usage_exits_with_2_and_prints_no_password() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, expected) in [
        (&["check"][..], "name a policy"),
        (&["check", "absent.toml"], "cannot read the policy absent.toml"),
        (&["serve", "--preset", "ycloud"], "there is no upstream"),
        (&["serve", "--preset", "ycloud", "--upstream", "http://me:hunter2@127.0.0.1"], "no user name"),
    ] {
        let said = assert_exits(command(folder.path()).args(flags), 2, expected).await;
        assert_lacks!(said, "hunter2");
    }
}
