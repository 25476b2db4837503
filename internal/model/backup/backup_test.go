package backup_test

import (
	"bytes"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
)

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestOnlyThreeBackendsAreAllowed(t *testing.T) {
	for repository, want := range map[string]backup.Backend{
		"/srv/backups": backup.Directory, "s3:https://s3.example.com/bucket/path": backup.S3, "s3:http://[::1]:9000/bucket": backup.S3, "sftp://me@example.com:22/srv": backup.SFTP,
		"": "", "/": "", "backups": "", "/srv/../etc": "", "/srv\n": "", "rclone:remote:path": "", "rest:https://example.com/x": "", "s3:example.com/bucket": "",
		"s3:https://key:hunter2@example.com/b": "", "s3:https://example.com/": "", "sftp://me:hunter2@example.com/srv": "", "sftp://-oProxyCommand=x@example.com/srv": "",
		"sftp://me@-oProxyCommand/srv": "", "sftp://example.com/srv": "", "sftp://me@example.com/%2e%2e": "",
	} {
		got, err := backup.BackendOf(repository)
		if got != want || (err == nil) != (want != "") || err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %q, %v", repository, got, err)
		}
	}
}

func FuzzRepository(f *testing.F) {
	f.Add("sftp://me@example.com:22/srv")
	f.Fuzz(func(t *testing.T, repository string) {
		if backend, _ := backup.BackendOf(repository); backend == backup.SFTP && strings.HasPrefix(repository[len("sftp://"):], "-") {
			t.Errorf("%q gives ssh an option", repository)
		}
	})
}

func TestASecretIsCheckedAndReadAsPeopleSaveIt(t *testing.T) {
	for _, c := range []struct{ repository, key, problem string }{
		{"/b", "RESTIC_PASSWORD_COMMAND", `has the key "RESTIC_PASSWORD_COMMAND"`}, {"s3:https://h/b", "password", "has no AWS_ACCESS_KEY_ID"},
		{"sftp://me@h/b", "ssh-privatekey", "has no known_hosts"}, {"/b", "ca.crt", "has no password"},
	} {
		if _, err := backup.Open(c.repository, map[string][]byte{c.key: []byte("hunter2")}); err == nil || !strings.Contains(err.Error(), c.problem) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: got %v", c, err)
		}
	}
	for _, password := range []string{"secret", "secret\n", "secret\r\n"} {
		vault, err := backup.Open("/b/", map[string][]byte{"password": []byte(password)})
		equal(t, "the error", err, nil)
		// Users derive it so too, and their repositories have it.
		equal(t, "the password", vault.For("shop").Password, "3841ce7bfc77c88e69f1af970dd20ff1ecc946b1417c87f77109ccd9a48bc189")
		equal(t, "the location", vault.For("shop").Location(), "/b/shop")
	}
}

func TestOnlyItsAgentCanReadAnOrdersCredentials(t *testing.T) {
	vault, _ := backup.Open("/b", map[string][]byte{"password": []byte("hunter2")})
	own, _ := backup.NewKey()
	other, _ := backup.NewKey()
	access := vault.For("shop")
	sealed, err := access.Seal(own.Public(), "order")
	if err != nil || bytes.Contains(sealed, []byte(access.Password)) {
		t.Fatal(err)
	}
	got, err := own.Unseal(sealed, "order")
	if err != nil || got.Password != access.Password || strings.Contains(fmt.Sprint(got), "hunter2") {
		t.Errorf("got %+v, %v", got, err)
	}
	_, stranger := other.Unseal(sealed, "order")
	if _, replayed := own.Unseal(sealed, "another"); stranger == nil || replayed == nil {
		t.Errorf("got %v and %v", stranger, replayed)
	}
}

func at(hour float64) time.Time {
	return time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC).Add(time.Duration(hour * float64(time.Hour)))
}

// taken returns a Backup of the claim data, which had these volumes.
func taken(hour float64, phase v1alpha1.BackupPhase, volumes ...string) *v1alpha1.Backup {
	b := backup.New("shop", "data", "p", at(hour))
	b.CreationTimestamp.Time = at(hour)
	b.Status = v1alpha1.BackupStatus{Phase: phase, Policy: "p", Time: &metav1.MicroTime{Time: at(hour)}, Conditions: []metav1.Condition{{Type: "Failed", LastTransitionTime: b.CreationTimestamp}}}
	for _, volume := range volumes {
		b.Status.Claims = append(b.Status.Claims, v1alpha1.BackupClaim{Name: "data", Volume: volume})
	}
	return b
}

func hourly() *v1alpha1.BackupPolicy {
	return &v1alpha1.BackupPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: "p", CreationTimestamp: metav1.NewTime(at(0))}, Spec: v1alpha1.BackupPolicySpec{Schedule: "@hourly", Keep: v1alpha1.Retention{Last: 1}},
	}
}

const good, bad = v1alpha1.BackupSucceeded, v1alpha1.BackupFailed

func TestWhenABackupIsDue(t *testing.T) {
	skewed := taken(9.99, good)
	skewed.Annotations = backup.Scheduled("shop", "data", "p", at(10)).Annotations
	for name, c := range map[string]struct {
		history backup.History
		want    backup.Standing
	}{
		"the first":              {nil, backup.Standing{Due: at(1), Next: at(1)}},
		"after downtime":         {backup.History{taken(1, good), taken(9.5, good)}, backup.Standing{Last: at(9.5), Due: at(10), Next: at(10)}},
		"after a failure":        {backup.History{taken(1, good), taken(2, bad)}, backup.Standing{Last: at(1), Due: at(2), Next: at(2.25), Trouble: "backup " + taken(2, bad).Name + " has failed: "}},
		"with a slow API server": {backup.History{skewed}, backup.Standing{Last: at(9.99), Due: at(11), Next: at(11)}},
		"while one runs":         {backup.History{taken(2, v1alpha1.BackupRunning)}, backup.Standing{Due: at(1)}},
		"after a clock's leap":   {backup.History{taken(8, good), taken(900, good)}, backup.Standing{Last: at(8), Due: at(9), Next: at(9)}},
	} {
		equal(t, name, fmt.Sprint(c.history.Standing(hourly(), &corev1.PersistentVolumeClaim{}, at(10))), fmt.Sprint(c.want))
	}
}

func TestTheLastGoodBackupOfAVolumeNeverExpires(t *testing.T) {
	all := []*v1alpha1.Backup{
		taken(1, good, "lost"), taken(2, good, "lost"), taken(3, good, "new", "log"), taken(4, good, "new"), taken(5, good, "new"),
		taken(6, bad, "new"), taken(7, bad, "new"), taken(8, bad, "new"), taken(9, bad, "new"),
	}
	expired, failed := backup.Outdated(hourly(), all)
	equal(t, "the expired", expired, []*v1alpha1.Backup{all[3], all[0]})
	equal(t, "the failed", failed, []*v1alpha1.Backup{all[5]})
	expired, failed = backup.Outdated(hourly(), append(all[5:], taken(10, good, "new")))
	equal(t, "the failed that may have left data", fmt.Sprint(expired[0].Name, len(expired), failed), fmt.Sprint(all[5].Name, 1, []int{}))
	moved := hourly()
	moved.Spec.Repository = "/elsewhere"
	expired, _ = backup.Outdated(moved, all)
	equal(t, "those that expire in a former repository", len(expired), 0)
}

func TestClaimsThatSharePodsGoTogether(t *testing.T) {
	using := func(phase corev1.PodPhase, claims ...string) *corev1.Pod {
		pod := &corev1.Pod{Status: corev1.PodStatus{Phase: phase}}
		for _, name := range claims {
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}})
		}
		return pod
	}
	pods := []*corev1.Pod{using("Running", "wal", "archive"), using("Running", "data", "wal", "cache"), using("Running", "cache", "other"), using("Succeeded", "data", "old")}
	equal(t, "the claims", backup.Together("data", pods, func(name string) bool { return name != "cache" }), []string{"archive", "data", "wal"})
}

func TestARestoreMustFitItsBackup(t *testing.T) {
	b := taken(1, good)
	b.Status.Claims = []v1alpha1.BackupClaim{{Name: "files", FSType: "ext4", SizeBytes: 1 << 30, UsedBytes: 400 << 20}, {Name: "raw", SizeBytes: 1 << 30}}
	for _, c := range []struct {
		claim   string
		demand  placement.Demand
		problem string
	}{
		{"files", placement.Demand{FSType: "xfs", Bytes: 500 << 20}, ""},
		{"files", placement.Demand{FSType: "ext4", Bytes: 100 << 20}, "less than"},
		{"files", placement.Demand{Bytes: 1 << 30}, "raw block device"},
		{"files", placement.Demand{FSType: "ext4", Bytes: 1 << 30, Encrypted: true}, "encryption"},
		{"raw", placement.Demand{Bytes: 1 << 30}, ""},
		{"raw", placement.Demand{Bytes: 500 << 20}, "less than"},
		{"other", placement.Demand{}, "has the claims files, raw"},
	} {
		origin, err := backup.Origin(b, placement.DataSource{For: c.claim})
		if err == nil {
			_, err = c.demand.From(origin)
		}
		if (err == nil) != (c.problem == "") || err != nil && !strings.Contains(err.Error(), c.problem) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
