use crate::harness::*;

#[tokio::test]
async fn what_init_prints_passes_check() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, expected) in [
        (&["init"][..], "/*\n  refuses over 100 a minute (token bucket), for each client_ip [api]\n"),
        (&["init", "--preset", "ycloud"], "    on the plan high_throughput: 1000 a second (token bucket)\n"),
    ] {
        let (code, policy) = run(command(folder.path()).args(flags)).await;
        std::fs::write(folder.path().join("policy.toml"), policy).unwrap();
        let (check_code, words) = run(command(folder.path()).args(["check", "policy.toml"])).await;
        assert!((code, check_code) == (0, 0) && words.contains(expected), "{words}");
    }
}

#[tokio::test]
async fn bad_usage_and_a_bad_policy_exit_with_2() {
    let setup = Setup::new("serve", "[quotas.api]\nlimitz = []\n", "sandbox");
    let (code, said) = run(&mut setup.command()).await;
    assert!(code == 2 && said.contains("policy.toml:2:1") && said.contains("needs `per"), "{said}");
    assert!(!setup.path("state").exists());

    for (flags, expected) in [
        (&["check"][..], "name a policy"),
        (&["check", "absent.toml"], "cannot read the policy absent.toml"),
        (&["serve", "--preset", "ycloud"], "there is no upstream"),
        (&["serve", "--preset", "ycloud", "--upstream", "http://me:hunter2@127.0.0.1"], "no user name"),
    ] {
        let (code, said) = run(command(&setup.path("")).args(flags)).await;
        assert!(code == 2 && said.contains(expected) && !said.contains("hunter2"), "{said}");
    }
}
