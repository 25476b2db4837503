//go:build vm

package vm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/driver/csi"
)

// This file runs in the guest, where the test binary plays a kubelet and a database.

const (
	tenantCommand = "tenant"
	kubeletDir    = "/run/kubelet"
	volumeBytes   = 192 * units.Mi
	recordBytes   = 4 * units.Ki
)

// tenant mounts a volume of each pool, checks that many records in each, and
// then adds more for ever. It prints each count once that many are synced.
// Its arguments are the count and the pools. It returns only an error.
func tenant(args []string) error {
	count, err := strconv.ParseInt(args[0], 10, 64)
	if err != nil {
		return err
	}
	conn, err := socket.GRPC(csi.Socket(kubeletDir))
	if err != nil {
		return err
	}
	var files []*os.File
	for _, pool := range args[1:] {
		f, err := openDatabase(conn, pool)
		for n := int64(0); n < count && err == nil; n++ {
			err = checkRecord(f, n)
		}
		if err != nil {
			return fmt.Errorf("pool %s: %w", pool, err)
		}
		files = append(files, f)
	}
	for ; ; count++ {
		fmt.Println(count)
		for _, f := range files {
			_, err := f.WriteAt(record(count), count*recordBytes)
			if err = errors.Join(err, f.Sync()); err == nil {
				err = checkRecord(f, rand.Int64N(count+1))
			}
			if err != nil {
				return err
			}
		}
		time.Sleep(25 * time.Millisecond)
	}
}

func record(n int64) []byte {
	data := make([]byte, recordBytes)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(data) // It cannot fail.
	return data
}

// checkRecord reads from the disk, and not from the page cache.
func checkRecord(f *os.File, n int64) error {
	got := make([]byte, recordBytes)
	err := unix.Fadvise(int(f.Fd()), n*recordBytes, recordBytes, unix.FADV_DONTNEED)
	if err == nil {
		_, err = f.ReadAt(got, n*recordBytes)
	}
	if err != nil || !bytes.Equal(got, record(n)) {
		return errors.Join(fmt.Errorf("record %d of %s is damaged", n, f.Name()), err)
	}
	return nil
}

func openDatabase(conn *grpc.ClientConn, pool string) (*os.File, error) {
	ctx, dir := context.Background(), filepath.Join("/run/staged", pool)
	capability := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{}},
	}
	_, err := spec.NewControllerClient(conn).CreateVolume(ctx, &spec.CreateVolumeRequest{
		Name: pool, Parameters: map[string]string{"pool": pool}, VolumeCapabilities: []*spec.VolumeCapability{capability},
		CapacityRange: &spec.CapacityRange{RequiredBytes: volumeBytes},
	}, grpc.WaitForReady(true))
	if err == nil {
		_, err = spec.NewNodeClient(conn).NodeStageVolume(ctx, &spec.NodeStageVolumeRequest{VolumeId: pool, StagingTargetPath: dir, VolumeCapability: capability})
	}
	if err != nil {
		return nil, err
	}
	f, err := os.OpenFile(filepath.Join(dir, "records"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	return f, durable.SyncDir(dir)
}
