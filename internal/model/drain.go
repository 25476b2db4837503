package model

import (
	"fmt"
	"strings"
)

// FileDrainEnded is in the reason of a disk beneath file pools, once its drain has left no volume on it.
const FileDrainEnded = "a drain has moved every volume off it"

// AfterFileDrain says what is left to do once the disk beneath these file pools holds no volume.
func AfterFileDrain(pools []string) string {
	const wipe = "unmount the disk. berth has not wiped it, so its free blocks still hold the volumes' data until you run berth disk wipe"
	if len(pools) == 0 {
		return "what is left to do: " + wipe
	}
	return fmt.Sprintf("what is left to do: pool %s takes no new volume, so delete each StorageClass that names it and create it again under the same name with another pool, and delete the Pool or give it another directory; then %s",
		strings.Join(pools, " and pool "), wipe)
}
